# Patroni for one Postgres in each of three regions. All three use this file unchanged, and
# docs/regions.md lists the variables that give each its name, addresses and passwords.
scope: ration

etcd3:
  use_proxies: true # Use the addresses in PATRONI_ETCD3_HOSTS, and discover no others.

bootstrap:
  dcs:
    # A commit waits for one standby, and only that standby can be promoted.
    synchronous_mode: true
    # With no standby, commits wait. A primary that is cut off therefore acknowledges nothing.
    synchronous_mode_strict: true
    # A primary that cannot renew its lease demotes itself, and a standby is promoted after ttl seconds.
    ttl: 20
    retry_timeout: 6
    # Calls resume once the other standby follows the new primary, which it notices at this interval.
    loop_wait: 1
    postgresql:
      use_pg_rewind: true # The old primary returns as a standby, without its unconfirmed commits.
      parameters:
        wal_retrieve_retry_interval: 500ms
  initdb:
    - encoding: UTF8
    - data-checksums

postgresql:
  authentication:
    superuser: {username: postgres}
    replication: {username: replicator}
  parameters:
    unix_socket_directories: ""
  pg_hba:
    - host all all all scram-sha-256
    - host replication replicator all scram-sha-256

# synchronous_mode_strict fences a primary whose Patroni has died.
watchdog:
  mode: "off"
