# The policy of `ration dev --demo`: an assistant that is sold to organisations by the seat.
account: org

limits:
  company-budget:
    display_name: The company's model budget
    unit: usd
    window: month
    max: 1500
    alert_at: [10%, 50%, 80%, 100%]

  included:
    display_name: Your organisation's allowance
    per: org
    unit: usd
    window: billing month
    plans: {free: 1, pro: 20, enterprise: 40}
    per_seat: true
    markup: 30%
    visible: true
    alert_at: [80%, 100%]

  member:
    display_name: Your own cap
    per: [org, user]
    unit: usd
    window: billing month
    max: unlimited
    markup: 30%

  daily-questions:
    display_name: Questions a day
    per: user
    unit: requests
    window: day
    plans: {free: 5, pro: 200, enterprise: 1000}

  large-model:
    display_name: The large model
    when: {model: atlas-large}
    per: [user, model]
    unit: tokens
    window: rolling 24h
    max: 400000

prices:
  atlas-large: {input: 5, output: 25, cache_read: 0.5}
  atlas-medium: {input: 3, output: 15, cache_read: 0.3}
  atlas-small: {input: 0.8, output: 4, cache_read: 0.08}
