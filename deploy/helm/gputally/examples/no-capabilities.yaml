# For nodes without MIG. On a MIG card the driver may then refuse to list processes, and
# `gputally doctor` says so.
securityContext:
  capabilities:
    add: []
