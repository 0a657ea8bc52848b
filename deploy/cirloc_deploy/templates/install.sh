#!/bin/sh
# Usage, as root: sh install.sh [WHEELS]
#
# Installs this host's files and restarts its units. With a folder from `make edge-wheels` or
# `make server-wheels`, it first installs that software, beside what is running.
set -eu
umask 022
prefix=@PREFIX@

if [ $# -gt 0 ]; then
    ls "$1"/cirloc-*.whl >/dev/null
    new=$prefix-$(date -u +%Y%m%dT%H%M%SZ)
    mkdir -p "$(dirname "$new")"
    mkdir "$new"
    trap 'rm -rf "$new"' EXIT
    python3 -m venv "$new"
    "$new/bin/pip" install --quiet --no-index "$1"/*.whl
    trap - EXIT
    if [ -d "$prefix" ] && [ ! -L "$prefix" ]; then # it was made by hand
        mv -T "$prefix" "$prefix-first"
    fi
    ln -sfn "$new" "$prefix"
fi

# Modes and owners are set here, since a copy may have lost them.
cd "$(dirname "$0")"
for file in etc/sys*.d/* etc/systemd/system/*; do
    install -D -m 644 "$file" "/$file"
done
systemd-sysusers /etc/sysusers.d/cirloc.conf
install -d -m 755 /etc/cirloc
for folder in etc/cirloc/*; do
    install -d -m 750 -g cirloc "/$folder"
    rm -rf "/$folder/bundle" "/$folder/site.toml"
    for file in $(find "$folder" -type f); do
        case $file in *.pem | */map-password) mode=600 ;; *) mode=640 ;; esac
        install -D -m $mode -g cirloc "$file" "/$file"
    done
done

if [ -d etc/sysctl.d ]; then
    systemctl restart systemd-sysctl
fi
cd etc/systemd/system
systemctl daemon-reload
systemctl enable --quiet cirloc-*.service
systemctl restart cirloc-*.service
