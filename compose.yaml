# The server, or a site, in a container. Run each on its own machine: see docs/installing.md.
x-fedlab: &fedlab
  image: fedlab-flower
  build: .
  pull_policy: never # an image of this name in a registry would be somebody else's
  user: ${KIT_OWNER:?Set KIT_OWNER to the user and group ids of the kit's owner, as in 1000:1000}
  init: true
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  server:
    <<: *fedlab
    profiles: [server]
    command: [deploy, server, federation/server]
    # The port of `fedlab deploy init --address`. The control port stays inside the container.
    ports: ["8443:8443"]
    volumes:
      # It holds federation/server, the experiment files and the runs.
      - type: bind
        source: ${STUDY:-./study}
        target: /work
        bind: { create_host_path: false }

  site:
    <<: *fedlab
    profiles: [site]
    command: [deploy, node, /kit, --data, "/data/${DATA_FILE:-patients.csv}"]
    volumes:
      - type: bind
        source: ${KIT:-./kit}
        target: /kit
        bind: { create_host_path: false }
      - type: bind
        source: ${DATA_FOLDER:-./data}
        target: /data
        read_only: true
        bind: { create_host_path: false }
