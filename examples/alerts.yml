# Prometheus alert rules for Postbus. Scrape `postbus serve` as the job "postbus", and tune the limits to your load.
# Every server reports the whole bus, so the rules take the maximum over servers, never the sum.
groups:
  - name: postbus
    rules:
      - alert: PostbusUnreachable
        expr: max(up{job="postbus"}) == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: No Postbus server answers, or none reaches the database.
          remedy: postbus doctor

      - alert: PostbusAgentHasNoWorker
        expr: max by (agent) (postbus_backlog_deliveries) > 0 and max by (agent) (postbus_agent_workers) == 0
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.agent }} has {{ $value }} deliveries due, and no worker."
          remedy: postbus doctor

      - alert: PostbusBacklogIsOld
        expr: max by (agent) (postbus_oldest_wait_seconds) > 600
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "Mail for {{ $labels.agent }} has been due for {{ $value | humanizeDuration }}."
          remedy: Add workers, or look in postbus.pending for a mailbox that is blocked.

      - alert: PostbusAttemptsAreFailing
        expr: >
          max(rate(postbus_attempts_failed_total[10m]))
          > 0.25 * max(rate(postbus_deliveries_handled_total[10m]))
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: More than one attempt in five fails.
          remedy: The view postbus.failures has the errors.

      - alert: PostbusDeadLetters
        expr: max by (agent) (postbus_dead_letters) > 0
        for: 5m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.agent }} has {{ $value }} dead letters."
          remedy: Mend the cause, then run postbus replay --failed.

      - alert: PostbusTasksAreStalled
        expr: max(postbus_open_tasks{status="stalled"}) > 0
        for: 15m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $value }} tasks have nothing left to run, and nobody ended them."
          remedy: postbus tasks --status stalled, then postbus explain TASK

      - alert: PostbusTasksTimeOut
        expr: max(increase(postbus_tasks_ended_total{outcome="timed_out"}[1h])) > 0
        labels: {severity: ticket}
        annotations:
          summary: Tasks passed their deadlines in the last hour.
          remedy: postbus tasks --status timed_out, then postbus explain TASK

      - alert: PostbusUnroutedMailGrows
        expr: max(delta(postbus_unrouted_messages[30m])) > 0
        for: 30m
        labels: {severity: ticket}
        annotations:
          summary: Messages keep arriving that nobody subscribes to.
          remedy: postbus doctor
