# kustomize adds a hash to the ConfigMap's name, and must be told where a LeaderWorkerSet uses it.
nameReference:
  - kind: ConfigMap
    fieldSpecs:
      - kind: LeaderWorkerSet
        path: spec/leaderWorkerTemplate/leaderTemplate/spec/containers/envFrom/configMapRef/name
      - kind: LeaderWorkerSet
        path: spec/leaderWorkerTemplate/workerTemplate/spec/containers/envFrom/configMapRef/name
