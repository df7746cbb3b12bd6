#!/bin/sh
# Run a command with no network but loopback. Hosts leave files in /tmp, so it gets its own unless the project is there.
[ "$(id -u)" = 0 ] || as_root=--map-root-user
exec unshare $as_root --net --mount sh -ec '
  PATH=$PATH:/usr/sbin:/sbin ip link set lo up
  case $(pwd -P) in /tmp/*) ;; *) mount -t tmpfs tmpfs /tmp ;; esac
  exec "$@"' sh "$@"
