# Flights out of New York in the week of the February 2013 blizzard. See README.md.

conf:
  environment: ${ETLCRAFT_ENVIRONMENT:-example}

# Uncomment these settings to post opened and cleared flags to Slack, or to schedule a daily run:
# alerts:
#   webhook: ${SLACK_WEBHOOK}
# schedule: 0 6 * * *
