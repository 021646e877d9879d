apiVersion: v1
kind: Namespace
metadata:
  name: rnnserve
  labels:
    pod-security.kubernetes.io/enforce: restricted
