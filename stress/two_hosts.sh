#!/usr/bin/env bash
# Trains on two hosts, which are network namespaces of its own, and then cuts the link between them. Needs root.
set -euo pipefail
job="$(dirname "$0")/job.py" scratch="$(mktemp -d)" name="shardwright-$$" timeout_s=20 pids=()
trap 'kill "${pids[@]}" 2> /dev/null || true; ip netns delete "$name-0"; ip netns delete "$name-1"; rm -rf "$scratch"' EXIT

for host in 0 1; do ip netns add "$name-$host"; done
ip link add wire netns "$name-0" type veth peer name wire netns "$name-1"
for host in 0 1; do
  ip -n "$name-$host" address add "10.0.0.$((host + 1))/24" dev wire
  ip -n "$name-$host" link set wire up
  ip -n "$name-$host" link set lo up
done

launch() {
  pids=()
  for host in 0 1; do
    ip netns exec "$name-$host" env GLOO_SOCKET_IFNAME=wire OMP_NUM_THREADS=1 "${PYTHON:-python3}" -m torch.distributed.run \
      --nnodes 2 --node-rank "$host" --master-addr 10.0.0.1 --master-port "$2" \
      "$job" "$scratch" "$1" "$timeout_s" > "$scratch/log-$host" 2>&1 &
    pids+=($!)
  done
}

launch 20 29500
for pid in "${pids[@]}"; do wait "$pid" || { cat "$scratch"/log-*; exit 1; }; done
test -f "$scratch/model/model.safetensors.index.json"
echo "Two hosts trained."

rm "$scratch"/doing-*
launch 1000000 29501
until test -f "$scratch/doing-1"; do kill -0 "${pids[@]}"; sleep 0.2; done
sleep 8
ip -n "$name-1" link set wire down
SECONDS=0
until [ "$(grep -l 'lost touch with' "$scratch"/log-* | wc -l)" = 2 ]; do
  [ "$SECONDS" -le "$timeout_s" ] || { cat "$scratch"/log-*; exit 1; }
  sleep 0.2
done
echo "After $SECONDS s, with a timeout of $timeout_s s:"
for host in 0 1; do grep -o 'Rank [0-9] .*lost touch with[^:.]*' "$scratch/log-$host" | tail -1; done
