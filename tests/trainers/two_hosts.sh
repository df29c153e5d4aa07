# Runs a command against a Ray of two hosts, which share one link and have no route out.
# Call it inside fresh network, mount and PID namespaces, with a scratch HOME.
set -euo pipefail
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled:// GLOO_SOCKET_IFNAME=link0
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN=$(od -An -N16 -tx1 /dev/urandom | tr -d ' ')
unset RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER
echo '{}' >"$HOME/ray_bootstrap_config.yaml"
printf '127.0.0.1 localhost %s\n192.0.2.1 one ::ffff:192.0.2.1\n192.0.2.2 two\n' "$(hostname)" >"$HOME/hosts"
printf '::ffff:192.0.2.1 one\n::ffff:192.0.2.2 two\n' >>"$HOME/hosts"
echo 'hosts: files' >"$HOME/nsswitch.conf"
mount --bind "$HOME/hosts" /etc/hosts
mount --bind "$HOME/nsswitch.conf" /etc/nsswitch.conf
export RAY_TMPDIR=$(mktemp -d)
trap 'rm -rf "$RAY_TMPDIR"' EXIT

unshare --net sleep infinity &
second=$!
until [ "$(readlink /proc/$second/ns/net)" != "$(readlink /proc/self/ns/net)" ]; do sleep 0.05; done
on_second() { nsenter --net=/proc/$second/ns/net "$@"; }
ip link add link0 type veth peer name link0 netns $second
link_up='ip link set lo up; ip address add $0/24 dev link0; ip link set link0 up'
sh -c "$link_up" 192.0.2.1
on_second sh -c "$link_up" 192.0.2.2

node='--num-cpus 1 --object-store-memory 200000000'
ray start --head --node-ip-address 192.0.2.1 --port 6379 --include-dashboard false $node
on_second ray start --address 192.0.2.1:6379 --node-ip-address 192.0.2.2 $node
RAY_ADDRESS=192.0.2.1:6379 "$@"
