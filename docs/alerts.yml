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
      - alert: SlipringOverloaded
        expr: slipring_rpc_calls_queued > 0 or slipring_rpc_full_connections > 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "Calls of {{ $labels.instance }} wait to start. Run `slipring stat` there."
      - alert: SlipringCallsFail
        expr: increase(slipring_rpc_errors_total[5m]) > 0.1 * increase(slipring_rpc_calls_total[5m])
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Over a tenth of the calls of {{ $labels.method }} fail at {{ $labels.instance }}."
      - alert: SlipringBlockedSenders
        expr: slipring_blocked_senders > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Peers of {{ $labels.instance }} read more slowly than it writes. Run `slipring stat` there."
      - alert: SlipringRefusals
        expr: increase(slipring_refusals_total[5m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} refuses clients for their {{ $labels.cause }}. Run `slipring stat` there."
