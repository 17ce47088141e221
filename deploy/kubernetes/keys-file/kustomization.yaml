# This component gives the routers the keys file in the Secret nanoserve-keys (docs/keys.md).
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: nanoserve-router}
      spec:
        template:
          spec:
            volumes: [{name: keys, secret: {secretName: nanoserve-keys}}]
            containers:
              - name: router
                env: [{name: NANOSERVE_KEYS_FILE, value: /keys/keys.yaml}]
                # With a subPath, Kubernetes would never update the file.
                volumeMounts: [{name: keys, mountPath: /keys, readOnly: true}]
