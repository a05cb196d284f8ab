# Prometheus alert rules for Slipring. Name this file under `rule_files`.
groups:
  - name: slipring
    rules:
      - alert: SlipringFallback
        expr: slipring_fallen_back_channels > 0 or increase(slipring_fallbacks_total[5m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "RDMA has failed for channels of {{ $labels.instance }}. Run `slipring stat --log` there."
      - alert: SlipringLostPeers
        expr: increase(slipring_lost_peers_total[5m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "Peers of {{ $labels.instance }} have died or become unreachable. Run `slipring stat --log` there."
      - alert: SlipringPathDown
        expr: slipring_paths_down > 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "A rail of {{ $labels.instance }} carries nothing. Run `slipring ping --mesh`."
      - alert: SlipringStalled
        expr: slipring_stalled_contexts > 0
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "A poll loop of {{ $labels.instance }} has stopped. Take a stack trace."
