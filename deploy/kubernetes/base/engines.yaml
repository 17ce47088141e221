# Routers look this name up every second. Their own links tell them which schedulers are ready.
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
  unhealthyPodEvictionPolicy: AlwaysAllow # a replica that has lost one pod serves nobody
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
    - type: External # running + waiting, from deploy/prometheus/rules.yml
      external:
        metric: {name: nanoserve_requests_in_engines}
        target: {type: AverageValue, averageValue: "128"} # half of max_num_seqs
  behavior:
    scaleDown: {stabilizationWindowSeconds: 600} # a replica is slow to start, and its cache is lost
