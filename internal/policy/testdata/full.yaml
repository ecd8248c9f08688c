timezone: UTC                      # the default
on_expiry: charge                  # the default; or release
require_labels: [plan]             # a call without them is INVALID_ARGUMENT
limits:
  daily-tokens:
    per: user
    unit: tokens
    window: day
    max: 100000                    # for everyone whose plan is not listed
    plans: {anonymous: 2000, pro: 2000000, staff: unlimited}
  image-questions:
    per: user
    when: {feature: image}
    unit: requests
    window: rolling 24h
    max: 5
  request-size: {unit: tokens, window: request, max: 32000}
  burst: {per: user, unit: requests, window: refill 1s, max: 5}
  monthly-budget: {unit: usd, window: month, max: 5000, alert_at: [80%, 100%]}
  hourly-spend: {unit: usd, window: hour, max: 40, shadow: true, alert_at: [100%]}
  provider-slots:
    per: model
    unit: requests
    window: in-flight
    max: 200
    share: {by: tenant, weights: {pro: 3}}
    adaptive: {min: 8, target_latency: 2s}
prices:                            # USD per million tokens; per_request in USD
  small-*: {input: 0.15, output: 0.60}
  large: {input: 3, output: 15, cache_read: 0.30, cache_write: 3.75}
  painter: {per_request: 0.04}
