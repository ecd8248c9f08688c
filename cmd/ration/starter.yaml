# A starter policy. Save your own as policy.yaml and run: ration dev --policy policy.yaml
limits:
  daily-questions:
    per: user
    unit: requests
    window: day
    max: 3
