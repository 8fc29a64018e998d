# Prometheus alert rules for a decoder's four metrics. Each of those is 0 while there is nothing to count, so a rule
# that fires on a low value also asks for traffic. The thresholds are starting points.
groups:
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
