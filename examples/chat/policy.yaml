limits:
  daily-questions:
    per: user
    unit: requests
    window: day
    max: 3
    plans: {anonymous: 1}
  # Counted for everyone together, so users never see its figures.
  monthly-budget: {unit: usd, window: month, max: 50}
prices:
  fake: {input: 0.15, output: 0.60}
