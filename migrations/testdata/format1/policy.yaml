# The policy in force in the dump. The label `feature` selects a group of limits.
x-chat: &chat {per: user, unit: tokens, when: {feature: chat}, max: 10_000}
x-models: &models {unit: tokens, when: {feature: models}, max: 1000}
limits:
  minute: {<<: *chat, window: minute}
  hour: {<<: *chat, window: hour}
  day: {<<: *chat, window: day, max: 1000, plans: {Pro: 5000, pro: 3000}, alert_at: [80%, 100%]}
  week: {<<: *chat, window: week, timezone: Asia/Tokyo}
  month: {<<: *chat, per: tenant, unit: usd, window: month, reset_day: 5, max: 100}
  first-use: {<<: *chat, window: first-use 24h}
  rolling: {<<: *chat, window: rolling 24h}
  refill: {<<: *chat, window: refill 1h}
  request: {unit: tokens, when: {feature: chat}, window: request, max: 9000}
  in-flight: {unit: requests, when: {feature: chat}, window: in-flight, max: 20, share: {by: tenant}}
  credit: {<<: *chat, per: tenant, unit: usd, window: lifetime, max: 0}
  questions: {<<: *chat, unit: requests, window: day, max: 50}
  shadow: {<<: *chat, window: day, max: 150, shadow: true}

  # This matches only a model that is named "!local".
  not-local: {unit: requests, when: {model: "!local"}, window: day, max: 0}

  model-day: {<<: *models, per: model, window: day}
  model-rolling: {<<: *models, per: model, window: rolling 24h}
  user-model-day: {<<: *models, per: [user, model], window: day}
  user-model-rolling: {<<: *models, per: [user, model], window: rolling 24h}

  caller-day: {per: caller, unit: tokens, when: {feature: jobs}, window: day, max: 1000}
  vancouver-day: {per: user, unit: tokens, when: {feature: zoned}, window: day, timezone: America/Vancouver, max: 1000}
prices:
  large: {input: 3, output: 15, cache_read: 0.30, cache_write: 3.75}
  embed: {input: 2}
