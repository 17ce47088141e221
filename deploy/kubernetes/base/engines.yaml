# Routers resolve this Service's name every second to find the schedulers. It also lists pods that
# are not ready, because a router learns from its own connection whether a scheduler is ready.
apiVersion: v1
kind: Service
metadata: {name: nanoserve-schedulers}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: nanoserve, nanoserve-scheduler: "true"}
  ports: [{name: grpc, port: 50052}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: nanoserve-engine}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: nanoserve, app.kubernetes.io/component: engine}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: nanoserve, app.kubernetes.io/component: router}
      ports: [{port: 50052}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: nanoserve-engine}
spec:
  maxUnavailable: 1
  # A replica that has lost one pod cannot serve requests, so evicting its other pods does no harm.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/name: nanoserve, app.kubernetes.io/component: engine}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: nanoserve-engine}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: nanoserve-engine}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    # The metric counts running and waiting requests. deploy/prometheus/rules.yml records it.
    - type: External
      external:
        metric: {name: nanoserve_requests_in_engines}
        target: {type: AverageValue, averageValue: "128"} # This is half of max_num_seqs.
  behavior:
    # Scale down slowly, because a replica is slow to start and its prefix cache is lost with it.
    scaleDown: {stabilizationWindowSeconds: 600}
