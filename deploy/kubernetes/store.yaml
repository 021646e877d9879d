# One server, whose volume outlives it. Steps get a 503 while it restarts, and none is lost.
# It has no disruption budget: with one pod, that could only forbid draining its node.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: store
spec:
  serviceName: store
  replicas: 1
  selector:
    matchLabels: {app: store}
  template:
    metadata:
      labels: {app: store}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: valkey
          image: valkey/valkey:9.1
          args: [valkey-server, /etc/valkey/redis.conf, --requirepass, $(REDISCLI_AUTH)]
          env:
            - name: REDISCLI_AUTH
              valueFrom:
                secretKeyRef: {name: secrets, key: STORE_PASSWORD}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe: # fails while it replays its log
            exec:
              command: [valkey-cli, -e, ping]
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            tcpSocket: {port: redis}
          resources: # the memory is over twice redis.conf's maxmemory
            requests: {cpu: "1", memory: 5Gi}
            limits: {memory: 5Gi}
          volumeMounts:
            - {name: config, mountPath: /etc/valkey}
            - {name: data, mountPath: /data}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
      volumes:
        - name: config
          configMap: {name: store}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: store
spec:
  clusterIP: None
  selector: {app: store}
  ports:
    - {name: redis, port: 6379}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: store
spec:
  podSelector:
    matchLabels: {app: store}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: replica}
      ports:
        - port: redis
