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
      enableServiceLinks: false # NANOSERVE_HTTP_PORT would be set to the Service's URL
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 35 # preStop, then drain_timeout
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
            - --max-connection-age=120 # then clients look the name up again, and find new routers
          # It does not start unless the Secret has NANOSERVE_API_KEYS, or --allow-anonymous is added.
          envFrom: [{configMapRef: {name: nanoserve}}, {secretRef: {name: nanoserve}}]
          env: [{name: HF_TOKEN, value: ""}] # hides the Secret's token, which only workers need
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8000}
            - {name: metrics, containerPort: 8001}
          startupProbe: {httpGet: {path: /health/live, port: 8001}, periodSeconds: 2, failureThreshold: 150}
          readinessProbe: {httpGet: {path: /health, port: 8001}, periodSeconds: 5, timeoutSeconds: 3}
          livenessProbe: {httpGet: {path: /health/live, port: 8001}, timeoutSeconds: 5}
          lifecycle:
            preStop: {sleep: {seconds: 5}} # until the Services have stopped sending calls here
          resources:
            requests: {cpu: "1", memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
---
# Headless, so that a gRPC client sees every router, and spreads its calls itself.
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
