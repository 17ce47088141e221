# A replica is a group of `size` pods. Each pod runs one pipeline stage, and the leader also runs the
# scheduler. The layout uses pipeline parallelism because the pods have no RDMA: a stage sends data
# once in each step, whereas tensor parallelism needs two all-reduces in each layer.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata: {name: nanoserve-engine}
spec:
  rolloutStrategy:
    type: RollingUpdate
    # One replica may be unavailable, so that an update can proceed without a spare GPU.
    rollingUpdateConfiguration: {maxSurge: 1, maxUnavailable: 1}
  leaderWorkerTemplate:
    size: 2
    # When a container restarts or a worker's pod is replaced, the other ranks keep their weights.
    # The leader's pod owns the others, so evicting it replaces the whole group.
    restartPolicy: None
    workerTemplate:
      metadata:
        labels: {app.kubernetes.io/name: nanoserve, app.kubernetes.io/component: engine}
      spec:
        enableServiceLinks: false
        automountServiceAccountToken: false
        securityContext: &not-root
          runAsNonRoot: true
          fsGroup: 1000
          seccompProfile: {type: RuntimeDefault}
        containers:
          - &workers
            name: workers
            image: nanoserve-gpu-worker
            args:
              - worker
              - --node-rank=$(LWS_WORKER_INDEX)
              - --plan-address=$(LWS_LEADER_ADDRESS):50053
              - --ranks-per-host=1 # Keep this equal to nvidia.com/gpu.
              - --tensor-parallel-size=1 # Keep this equal to nvidia.com/gpu.
              - --pipeline-parallel-size=2 # Keep this equal to `size`.
              # Only the NetworkPolicy below protects the traffic between ranks.
              - --trust-network
              - --probe-port=8002
              # With cuda, a missing driver is an error. With auto, the worker could run on the CPU.
              - --device=cuda
              # The default, 0.9, is the threshold of the NanoserveMemoryHigh alert.
              - --gpu-memory-utilization=0.85
            envFrom: &settings [{configMapRef: {name: nanoserve}}]
            # Each container gets only the keys of the Secret that it needs.
            env:
              - &cluster-key
                name: NANOSERVE_CLUSTER_KEY
                valueFrom: {secretKeyRef: {name: nanoserve, key: NANOSERVE_CLUSTER_KEY}}
              - name: HF_TOKEN
                valueFrom: {secretKeyRef: {name: nanoserve, key: HF_TOKEN, optional: true}}
            startupProbe: {httpGet: {path: /health/live, port: 8002}, periodSeconds: 2, failureThreshold: 30}
            readinessProbe: {httpGet: {path: /health, port: 8002}, periodSeconds: 5}
            livenessProbe: {httpGet: {path: /health/live, port: 8002}, timeoutSeconds: 5}
            resources:
              requests: {cpu: "2", memory: 8Gi, nvidia.com/gpu: 1}
              limits: {memory: 8Gi, nvidia.com/gpu: 1}
            securityContext: &unprivileged {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
            volumeMounts:
              - {name: models, mountPath: /models}
              - {name: triton-cache, mountPath: /triton-cache}
              - {name: shm, mountPath: /dev/shm}
        volumes: &volumes
          - {name: models, emptyDir: {}}
          # Triton's compiled kernels survive a restart of the container here.
          - {name: triton-cache, emptyDir: {}}
          - {name: shm, emptyDir: {medium: Memory}}
    leaderTemplate:
      metadata:
        labels:
          app.kubernetes.io/name: nanoserve
          app.kubernetes.io/component: engine
          nanoserve-scheduler: "true"
      spec:
        enableServiceLinks: false
        automountServiceAccountToken: false
        securityContext: *not-root
        containers:
          - name: scheduler
            image: nanoserve-service
            args:
              - scheduler
              - --scheduler-address=0.0.0.0:50052
              - --plan-address=0.0.0.0:50053
              - --probe-port=8001
            envFrom: *settings
            env: [*cluster-key]
            ports: [{name: grpc, containerPort: 50052}]
            startupProbe: {httpGet: {path: /health/live, port: 8001}, periodSeconds: 2, failureThreshold: 30}
            readinessProbe: {httpGet: {path: /health, port: 8001}, periodSeconds: 5}
            livenessProbe: {httpGet: {path: /health/live, port: 8001}, timeoutSeconds: 5}
            resources:
              requests: {cpu: "1", memory: 256Mi}
              limits: {memory: 2Gi}
            securityContext: *unprivileged
          - *workers
        volumes: *volumes
---
# Engine pods may reach each other on any port, because torch.distributed picks its own ports.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: nanoserve-ranks}
spec:
  podSelector:
    matchLabels: &engines {app.kubernetes.io/name: nanoserve, app.kubernetes.io/component: engine}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchLabels: *engines}}]
