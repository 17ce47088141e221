apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base, engine.yaml]
configurations: [name-references.yaml]
patches:
  - target: {kind: HorizontalPodAutoscaler, name: nanoserve-engine}
    patch: |
      - op: replace
        path: /spec/scaleTargetRef
        value: {apiVersion: leaderworkerset.x-k8s.io/v1, kind: LeaderWorkerSet, name: nanoserve-engine}
