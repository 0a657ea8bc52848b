#!/bin/sh
# Usage: follow-names.sh HAPROXY_CONFIGURATION NAME...
#
# Runs HAProxy with the names' addresses in ADDRESS_0, ADDRESS_1 and so on, and ends it when a name
# gets an address or another one; systemd then starts it again. HAProxy's own resolvers know neither
# /etc/hosts nor search domains, and take the servers down when the name server fails.
configuration=$1
shift

address_of() {
    getent ahostsv4 "$1" | cut -d' ' -f1 | sort | head -n 1
}

index=0 known=" "
for name; do
    address=$(address_of "$name")
    [ -n "$address" ] || echo "$name does not resolve; waiting for it" >&2
    export "ADDRESS_$index=${address:-none}"
    index=$((index + 1)) known="$known$name=$address "
done

while sleep 2 && kill -0 $$ 2>/dev/null; do
    for name; do
        address=$(address_of "$name")
        case $known in *" $name=$address "*) continue ;; esac
        if [ -n "$address" ]; then
            echo "$name is now at $address; restarting" >&2
            kill $$
            exit
        fi
    done
done &
exec /usr/sbin/haproxy -db -f "$configuration"
