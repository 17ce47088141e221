apiVersion: apps/v1
kind: Deployment
metadata: {name: nanoserve-router}
spec:
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: &labels {app.kubernetes.io/name: nanoserve, app.kubernetes.io/component: router}
  template:
    metadata:
      labels: *labels
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8001"}
    spec:
      # Service links would set NANOSERVE_HTTP_PORT to the URL of the Service nanoserve-http.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # This leaves time for the preStop sleep and then for drain_timeout.
      terminationGracePeriodSeconds: 35
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: *labels}
      containers:
        - name: router
          image: nanoserve-service
          args:
            - router
            - --scheduler-address=nanoserve-schedulers:50052
            - --probe-port=8001
            # Clients resolve the Service's name again when they reconnect, and so find new routers.
            - --max-connection-age=120
          # The router starts only if the Secret has NANOSERVE_API_KEYS, or you add --allow-anonymous.
          envFrom: [{configMapRef: {name: nanoserve}}, {secretRef: {name: nanoserve}}]
          # This hides the Secret's HF_TOKEN, which only workers need.
          env: [{name: HF_TOKEN, value: ""}]
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8000}
            - {name: metrics, containerPort: 8001}
          startupProbe: {httpGet: {path: /health/live, port: 8001}, periodSeconds: 2, failureThreshold: 150}
          readinessProbe: {httpGet: {path: /health, port: 8001}, periodSeconds: 5, timeoutSeconds: 3}
          livenessProbe: {httpGet: {path: /health/live, port: 8001}, timeoutSeconds: 5}
          lifecycle:
            # Keep serving until the Services have stopped sending new calls to this pod.
            preStop: {sleep: {seconds: 5}}
          resources:
            requests: {cpu: "1", memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
---
# This Service is headless, so that a gRPC client sees every router and balances its own calls.
apiVersion: v1
kind: Service
metadata: {name: nanoserve-grpc}
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: nanoserve, app.kubernetes.io/component: router}
  ports: [{name: grpc, port: 50051}]
---
apiVersion: v1
kind: Service
metadata: {name: nanoserve-http}
spec:
  selector: {app.kubernetes.io/name: nanoserve, app.kubernetes.io/component: router}
  ports: [{name: http, port: 8000}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: nanoserve-router}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: nanoserve, app.kubernetes.io/component: router}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
        - namespaceSelector: {matchLabels: {nanoserve-client: "true"}}
      ports: [{port: 50051}, {port: 8000}]
    - from:
        - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}
      ports: [{port: 8001}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: nanoserve-router}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: nanoserve, app.kubernetes.io/component: router}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: nanoserve-router}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: nanoserve-router}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Resource
      resource: {name: cpu, target: {type: Utilization, averageUtilization: 60}}
