# This base has the routers, and the Service, policies and autoscaler for the engine pods. Do not
# apply it directly: apply single-node or multi-node, which add the engine pods.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [router.yaml, engines.yaml]
configMapGenerator:
  # Every container reads this ConfigMap, so a change to it starts a rolling update of all pods.
  - name: nanoserve
    literals:
      - NANOSERVE_MODEL=HuggingFaceTB/SmolLM2-360M-Instruct
      - NANOSERVE_HOST=0.0.0.0
      - NANOSERVE_LOG_FORMAT=json
      - NANOSERVE_LOG_REQUESTS=true
