# Replicas keep nothing but compiled kernels. A stream's bits are the same on one kind of CPU, so
# add a nodeSelector if the nodes differ.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: replica
spec:
  selector:
    matchLabels: {app: replica}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  template:
    metadata:
      labels: {app: replica}
    spec:
      enableServiceLinks: false # or the Service named rnnserve sets RNNSERVE_PORT
      terminationGracePeriodSeconds: 60 # over preStop plus shutdown_timeout
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: replica}
      containers:
        - name: rnnserve
          image: rnnserve
          env:
            - name: RNNSERVE_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: secrets, key: RNNSERVE_ADMIN_KEY}
            - name: STORE_PASSWORD
              valueFrom:
                secretKeyRef: {name: secrets, key: STORE_PASSWORD}
            - {name: RNNSERVE_STORE, value: "redis://:$(STORE_PASSWORD)@store"}
            - {name: RNNSERVE_THREADS, value: "1"} # the CPU request; no limit tells it so
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          lifecycle:
            preStop:
              sleep: {seconds: 10} # for the proxies to see it leave
          resources: # no CPU limit, whose throttling would stall live streams
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 4Gi}
          volumeMounts:
            - {name: kernels, mountPath: /data}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
      volumes:
        - name: kernels
          emptyDir: {}
---
# Headless: its name resolves to every ready replica.
apiVersion: v1
kind: Service
metadata:
  name: replica
spec:
  clusterIP: None
  selector: {app: replica}
  ports:
    - {name: http, port: 8000}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: replica
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: replica}
  minReplicas: 2
  maxReplicas: 16
  metrics:
    - type: Resource
      resource:
        name: cpu
        # Low, since a busy replica also waits for the store, and must take a failed one's load.
        target: {type: Utilization, averageUtilization: 40}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: replica
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: replica}
