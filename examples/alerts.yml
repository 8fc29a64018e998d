# Prometheus alert rules for Guiderail's decoders. The thresholds are starting points.
groups:
  # Each gauge of the last five minutes is 0 while there is nothing to count, so a rule that fires on a low value also
  # asks for traffic.
  - name: guiderail
    rules:
      - alert: GuiderailPlansMissing
        expr: >
          guiderail_grammar_cache_hit_rate{cache="plan"} < 0.5
          and on (instance, cache) sum by (instance, cache) (rate(guiderail_grammar_cache_lookups_total[5m])) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Most requests on {{ $labels.instance }} wait for the compiler.
          description: Register the schemas that recur, keep per-request values out of them, or raise --grammar-cache-bytes.

      - alert: GuiderailMasksMissing
        expr: >
          guiderail_grammar_cache_hit_rate{cache="state"} < 0.2
          and on (instance, cache) sum by (instance, cache) (rate(guiderail_grammar_cache_lookups_total[5m])) > 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Most masks on {{ $labels.instance }} are built anew.
          description: If guiderail_grammar_cache_bytes keeps falling back, raise --grammar-cache-bytes.

      - alert: GuiderailGrammarsWidened
        expr: >
          guiderail_masked_vocab_ratio < 0.5 * avg_over_time((guiderail_masked_vocab_ratio > 0)[1d:5m])
          and on (instance) rate(guiderail_mask_tokens_total[5m]) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Masks on {{ $labels.instance }} ban half as much as they usually do.
          description: A new version may have loosened a field. Compare the width reports.

      - alert: GuiderailConstraintsDropped
        expr: >
          guiderail_constrained_batch_mix{mode="plain"} > 0.95
          and avg_over_time(guiderail_constrained_batch_mix{mode="plain"}[1d] offset 30m) < 0.5
          and on (instance) increase(guiderail_mask_tokens_total[1d]) > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: Traffic on {{ $labels.instance }} has become almost all plain.
          description: A client or a router may be dropping the fields that carry constraints.

      - alert: GuiderailSlowTail
        expr: guiderail_tail_p95_seconds > 30
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One {{ $labels.mode }} request in twenty on {{ $labels.instance }} takes over 30 seconds.
          description: If guiderail_requests_waiting is high too, add a decoder.

  # Each rule holds a version, on all decoders together, to its subject's share over the day that ended an hour ago. It
  # fires at ten points more, given over 50 replies in ten minutes.
  - name: guiderail-rollouts
    rules:
      - alert: GuiderailVersionClosedEarly
        expr: >
          sum by (subject, version) (rate(guiderail_version_requests_closed_early_total{subject!=""}[10m]))
            / sum by (subject, version) (rate(guiderail_version_requests_total[10m]))
          > on (subject) group_left () 0.1
            + sum by (subject) (increase(guiderail_version_requests_closed_early_total[1d] offset 1h))
            / sum by (subject) (increase(guiderail_version_requests_total[1d] offset 1h))
          and sum by (subject, version) (increase(guiderail_version_requests_total[10m])) > 50
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Replies under {{ $labels.subject }}/{{ $labels.version }} run out of tokens more often than usual.
          description: The version may ask for more than max_tokens holds. Raise that, or move the label back.

      - alert: GuiderailVersionOverrules
        expr: >
          sum by (subject, version) (rate(guiderail_version_requests_overruled_total{subject!=""}[10m]))
            / sum by (subject, version) (rate(guiderail_version_requests_total[10m]))
          > on (subject) group_left () 0.1
            + sum by (subject) (increase(guiderail_version_requests_overruled_total[1d] offset 1h))
            / sum by (subject) (increase(guiderail_version_requests_total[1d] offset 1h))
          and sum by (subject, version) (increase(guiderail_version_requests_total[10m])) > 50
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The schema {{ $labels.subject }}/{{ $labels.version }} overrules the model more often than usual.
          description: A bound may be too tight. Read guiderail.overruled_fields in its replies, or move the label back.
