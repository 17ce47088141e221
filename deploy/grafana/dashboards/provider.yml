apiVersion: 1
providers:
  - name: nanoserve
    type: file
    options: {path: /etc/grafana/provisioning/dashboards}
