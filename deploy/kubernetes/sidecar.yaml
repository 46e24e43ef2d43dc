# It needs the secret truetally-sidecar, with the keys uri and jwt-secret.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: truetally-sidecar
spec:
  replicas: 2
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: truetally
      app.kubernetes.io/component: sidecar
  template:
    metadata:
      labels: *labels
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8080"
    spec:
      automountServiceAccountToken: false
      # Service links would add variables that start with TRUETALLY_.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: *labels
      containers:
        - name: sidecar
          image: truetally:0.1.0
          args: [serve, --host, 0.0.0.0, --port, "8080", --workers, "2"]
          env:
            - name: TRUETALLY_URI
              valueFrom:
                secretKeyRef: {name: truetally-sidecar, key: uri}
            - name: TRUETALLY_JWT_SECRET
              valueFrom:
                secretKeyRef: {name: truetally-sidecar, key: jwt-secret}
          ports:
            - {name: http, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {sizeLimit: 64Mi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: truetally-sidecar
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: truetally
      app.kubernetes.io/component: sidecar
---
apiVersion: v1
kind: Service
metadata:
  name: truetally-sidecar
spec:
  type: ClusterIP
  selector:
    app.kubernetes.io/name: truetally
    app.kubernetes.io/component: sidecar
  ports:
    - {name: http, port: 8080, targetPort: http}
