# Replicas behind HAProxy, sharing a Valkey. With secrets.env as docs/cluster.md makes it:
#
#   kubectl apply -k deploy
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: rnnserve

resources:
  - kubernetes/namespace.yaml
  - kubernetes/store.yaml
  - kubernetes/replicas.yaml
  - kubernetes/proxy.yaml

images:
  - name: rnnserve
    newName: rnnserve # where you pushed the image that the Dockerfile builds
    newTag: 0.2.0

secretGenerator:
  - name: secrets
    envs: [secrets.env]

configMapGenerator:
  - name: store
    files: [redis.conf]
  - name: proxy
    files: [haproxy.cfg, haproxy.lua]
