# The routers, and what stands around the engines. Apply single-node or multi-node, which add those.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [router.yaml, engines.yaml]
configMapGenerator:
  - name: nanoserve # for every container; a change rolls them all
    literals:
      - NANOSERVE_MODEL=HuggingFaceTB/SmolLM2-360M-Instruct
      - NANOSERVE_HOST=0.0.0.0
      - NANOSERVE_LOG_FORMAT=json
      - NANOSERVE_LOG_REQUESTS=true
