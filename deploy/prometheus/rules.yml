# Every router reports the same gauges for each replica. The rules take `max by (replica)` of those
# gauges, so that each replica counts once.
groups:
  - name: nanoserve
    rules:
      # The Kubernetes autoscaler for the engine pods scales on this metric.
      - record: nanoserve:requests_in_engines:sum
        expr: |
          sum by (namespace, model) (
            max by (namespace, model, replica) (nanoserve_requests_running + nanoserve_requests_waiting)
          )

      - alert: NanoserveGpuBusy
        expr: max by (namespace, model, replica, rank) (nanoserve_rank_utilization_ratio{device="cuda"}) > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The GPU of {{ $labels.replica }}, rank {{ $labels.rank }}, is over 90% busy.

      - alert: NanoserveSlowQueue
        expr: |
          histogram_quantile(
            0.95, sum by (namespace, model, le) (rate(nanoserve_queue_seconds_bucket[5m]))
          ) > 0.5
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: More than one request in twenty waits over 500 ms to start.

      - alert: NanoserveMemoryHigh
        expr: |
          max by (namespace, model, replica, rank) (
            nanoserve_rank_memory_bytes / nanoserve_rank_memory_limit_bytes
          ) > 0.9
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.replica }}, rank {{ $labels.rank }}, uses over 90% of its memory."

      # This counts only the server's failures. A flood's refusals are left out of the total too,
      # or they would hide them. It is over all models, as a call can fail before its model is known.
      - alert: NanoserveErrors
        expr: |
          sum by (namespace) (rate(nanoserve_requests_total{status=~"INTERNAL|UNAVAILABLE"}[5m]))
          / sum by (namespace) (rate(nanoserve_requests_total{status!="RESOURCE_EXHAUSTED"}[5m]))
          > 0.01
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of requests fail.

      # This is only a warning, because one key can cause it alone while the others are served well.
      - alert: NanoserveOverloaded
        expr: |
          sum by (namespace) (
            rate(nanoserve_requests_total{reason=~"OVERLOADED|DEADLINE_EXCEEDED"}[5m])
          )
          / sum by (namespace) (rate(nanoserve_requests_total{reason!="RATE_LIMITED"}[5m])) > 0.01
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of requests are shed or pass their deadlines.

      - alert: NanoserveNoReplica
        expr: nanoserve_replicas{state="ready"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The router {{ $labels.instance }} has no ready scheduler for {{ $labels.model }}.

      # A router that is down reports nothing, so none of the alerts above can fire for it.
      - alert: NanoserveNoRouter
        expr: |
          (
              group by (namespace) (last_over_time(nanoserve_replicas[1d]))
            unless
              group by (namespace) (nanoserve_replicas)
          )
          or absent(nanoserve_replicas)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No router answers Prometheus.

      # Models are mixed during a rolling update, so this fires only if that lasts for an hour.
      - alert: NanoserveMixedModels
        expr: |
          max by (namespace, model) (nanoserve_replicas{state="other_model"}) > 0
          or count by (namespace, model) (
            group by (namespace, model, fingerprint) (nanoserve_model_info)
          ) > 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The replicas or the routers do not all have the same model.

      # Until this is mended, a revoked key still works, and a router that restarts does not start.
      - alert: NanoserveReloadFailed
        expr: nanoserve_reload_failed > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The router {{ $labels.instance }} cannot use its new {{ $labels.setting }}.
