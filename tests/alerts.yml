# For `promtool test rules`. Each alert has a case just over its limit, and one that must stay quiet.
rule_files: [../deploy/prometheus/rules.yml]
tests:
  - name: a busy GPU fires once, however many routers repeat it; a CPU and a dip do not
    interval: 1m
    input_series:
      - {series: 'nanoserve_rank_utilization_ratio{instance="a",replica="x",rank="0",device="cuda"}', values: 0.91x10}
      - {series: 'nanoserve_rank_utilization_ratio{instance="b",replica="x",rank="0",device="cuda"}', values: 0.91x10}
      - {series: 'nanoserve_rank_utilization_ratio{instance="a",replica="x",rank="1",device="cuda"}', values: 1 1 1 0.9 1x6}
      - {series: 'nanoserve_rank_utilization_ratio{instance="a",replica="y",rank="0",device="cpu"}', values: 1x10}
    alert_rule_test:
      - {alertname: NanoserveGpuBusy, eval_time: 4m}
      - alertname: NanoserveGpuBusy
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, replica: x, rank: "0"}
            exp_annotations: {summary: "The GPU of x, rank 0, is over 90% busy."}

  - name: 6% of requests wait too long, against 4%
    interval: 1m
    input_series:
      - {series: 'nanoserve_queue_seconds_bucket{namespace="slow",le="0.5"}', values: 0+94x10}
      - {series: 'nanoserve_queue_seconds_bucket{namespace="slow",le="1.0"}', values: 0+100x10}
      - {series: 'nanoserve_queue_seconds_bucket{namespace="slow",le="+Inf"}', values: 0+100x10}
      - {series: 'nanoserve_queue_seconds_bucket{namespace="fine",le="0.5"}', values: 0+96x10}
      - {series: 'nanoserve_queue_seconds_bucket{namespace="fine",le="1.0"}', values: 0+100x10}
      - {series: 'nanoserve_queue_seconds_bucket{namespace="fine",le="+Inf"}', values: 0+100x10}
    alert_rule_test:
      - alertname: NanoserveSlowQueue
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: slow}
            exp_annotations: {summary: More than one request in twenty waits over 500 ms to start.}

  - name: 91% of memory, against 89%
    interval: 1m
    input_series:
      - {series: 'nanoserve_rank_memory_bytes{replica="x",rank="0"}', values: 91x10}
      - {series: 'nanoserve_rank_memory_limit_bytes{replica="x",rank="0"}', values: 100x10}
      - {series: 'nanoserve_rank_memory_bytes{replica="x",rank="1"}', values: 89x10}
      - {series: 'nanoserve_rank_memory_limit_bytes{replica="x",rank="1"}', values: 100x10}
    alert_rule_test:
      - alertname: NanoserveMemoryHigh
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, replica: x, rank: "0"}
            exp_annotations: {summary: "x, rank 0, uses over 90% of its memory."}

  - name: failures add up to 1.2%, and a flood neither counts as failures nor hides them
    interval: 1m
    input_series:
      - {series: 'nanoserve_requests_total{namespace="bad",status="OK"}', values: 0+988x10}
      - {series: 'nanoserve_requests_total{namespace="bad",status="INTERNAL",reason="INTERNAL"}', values: 0+6x10}
      - {series: 'nanoserve_requests_total{namespace="bad",status="UNAVAILABLE",reason="UNAVAILABLE"}', values: 0+6x10}
      - {series: 'nanoserve_requests_total{namespace="bad",status="RESOURCE_EXHAUSTED",reason="RATE_LIMITED"}', values: 0+9000x10}
      - {series: 'nanoserve_requests_total{namespace="busy",status="OK"}', values: 0+988x10}
      - {series: 'nanoserve_requests_total{namespace="busy",status="RESOURCE_EXHAUSTED",reason="OVERLOADED"}', values: 0+6x10}
      - {series: 'nanoserve_requests_total{namespace="busy",status="DEADLINE_EXCEEDED",reason="DEADLINE_EXCEEDED"}', values: 0+6x10}
      - {series: 'nanoserve_requests_total{namespace="flood",status="OK"}', values: 0+100x10}
      - {series: 'nanoserve_requests_total{namespace="flood",status="RESOURCE_EXHAUSTED",reason="OVERLOADED"}', values: 0+9000x10}
      - {series: 'nanoserve_requests_total{namespace="flood",status="DEADLINE_EXCEEDED",reason="DEADLINE_EXCEEDED"}', values: 0+100x10}
      - {series: 'nanoserve_requests_total{namespace="fine",status="OK"}', values: 0+882x10}
      - {series: 'nanoserve_requests_total{namespace="fine",status="UNAVAILABLE",reason="UNAVAILABLE"}', values: 0+9x10}
      - {series: 'nanoserve_requests_total{namespace="fine",status="RESOURCE_EXHAUSTED",reason="OVERLOADED"}', values: 0+9x10}
      - {series: 'nanoserve_requests_total{namespace="fine",status="RESOURCE_EXHAUSTED",reason="RATE_LIMITED"}', values: 0+100x10}
      - {series: 'nanoserve_requests_total{namespace="fine",status="CANCELLED"}', values: 0+100x10}
    alert_rule_test:
      - alertname: NanoserveErrors
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: bad}
            exp_annotations: {summary: Over 1% of requests fail.}
      - alertname: NanoserveOverloaded
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: busy}
            exp_annotations: {summary: Over 1% of requests are shed or pass their deadlines.}
          - exp_labels: {severity: warning, namespace: flood}
            exp_annotations: {summary: Over 1% of requests are shed or pass their deadlines.}

  - name: a router without replicas of one model; and the autoscaler's sum counts each replica once
    interval: 1m
    input_series:
      - {series: 'nanoserve_replicas{instance="a",model="m",state="ready"}', values: 0x10}
      - {series: 'nanoserve_replicas{instance="a",model="n",state="ready"}', values: 1x10}
      - {series: 'nanoserve_replicas{instance="b",state="ready"}', values: 1x10}
      - {series: 'nanoserve_requests_running{instance="a",replica="x"}', values: 3x10}
      - {series: 'nanoserve_requests_waiting{instance="a",replica="x"}', values: 4x10}
      - {series: 'nanoserve_requests_running{instance="b",replica="x"}', values: 3x10}
      - {series: 'nanoserve_requests_waiting{instance="b",replica="x"}', values: 4x10}
      - {series: 'nanoserve_requests_running{instance="b",replica="y"}', values: 10x10}
      - {series: 'nanoserve_requests_waiting{instance="b",replica="y"}', values: 0x10}
    alert_rule_test:
      - alertname: NanoserveNoReplica
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, model: m, state: ready}
            exp_annotations: {summary: The router a has no ready scheduler for m.}
    promql_expr_test:
      - expr: nanoserve:requests_in_engines:sum
        eval_time: 5m
        exp_samples: [{labels: "nanoserve:requests_in_engines:sum", value: 17}]

  - name: one namespace loses its last router, and another only one of two
    interval: 1m
    input_series:
      - {series: 'nanoserve_replicas{namespace="dead",instance="a",state="ready"}', values: 1 1 stale}
      - {series: 'nanoserve_replicas{namespace="fine",instance="b",state="ready"}', values: 1 1 stale}
      - {series: 'nanoserve_replicas{namespace="fine",instance="c",state="ready"}', values: 1x10}
    alert_rule_test:
      - {alertname: NanoserveNoRouter, eval_time: 3m}
      - alertname: NanoserveNoRouter
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, namespace: dead}
            exp_annotations: {summary: No router answers Prometheus.}

  - name: no router has ever answered
    interval: 1m
    input_series:
      - {series: 'up{job="nanoserve"}', values: 0x10}
    alert_rule_test:
      - alertname: NanoserveNoRouter
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: No router answers Prometheus.}

  - name: a stray replica, and routers that disagree, against an upgrade that ends and a second name
    interval: 1m
    input_series:
      - {series: 'nanoserve_replicas{namespace="stray",state="other_model"}', values: 1x70}
      - {series: 'nanoserve_model_info{namespace="split",instance="a",fingerprint="x"}', values: 1x70}
      - {series: 'nanoserve_model_info{namespace="split",instance="b",fingerprint="y"}', values: 1x70}
      - {series: 'nanoserve_replicas{namespace="fine",state="other_model"}', values: 1x30 0x40}
      - {series: 'nanoserve_model_info{namespace="fine",instance="a",fingerprint="x"}', values: 1x70}
      - {series: 'nanoserve_model_info{namespace="fine",instance="b",fingerprint="x"}', values: 1x70}
      - {series: 'nanoserve_model_info{namespace="fine",instance="b",model="n",fingerprint="z"}', values: 1x70}
    alert_rule_test:
      - alertname: NanoserveMixedModels
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: stray}
            exp_annotations: {summary: The replicas or the routers do not all have the same model.}
          - exp_labels: {severity: warning, namespace: split}
            exp_annotations: {summary: The replicas or the routers do not all have the same model.}

  - name: a keys file that stays bad, against certificates that are mended at once
    interval: 1m
    input_series:
      - {series: 'nanoserve_reload_failed{instance="a",setting="keys_file"}', values: 0 1x5}
      - {series: 'nanoserve_reload_failed{instance="a",setting="tls_cert"}', values: 0 0 1 0x3}
    alert_rule_test:
      - alertname: NanoserveReloadFailed
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, setting: keys_file}
            exp_annotations: {summary: The router a cannot use its new keys_file.}
