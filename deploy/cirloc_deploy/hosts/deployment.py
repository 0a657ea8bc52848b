"""What each host of a site needs, as a tree to copy onto its root."""

import json
import logging
import secrets
import shlex
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.resources import files
from pathlib import Path
from string import Template

from cirloc_central.changes.succession import edited
from cirloc_central.serving.revoked import REVOKED
from cirloc_deploy.hosts import certificates, haproxy
from cirloc_deploy.hosts.certificates import PROXY, SERVER, file_name, folder_name
from cirloc_edge.sources import BUFFER_BYTES
from cirloc_shared.address import Address
from cirloc_shared.bundle import Bundle
from cirloc_shared.channels import TLS_FILES
from cirloc_shared.errors import CirlocError
from cirloc_shared.files import atomic, check_output
from cirloc_shared.hosts import ip
from cirloc_shared.listener_port import SerialPort, parse_source
from cirloc_shared.schema import require
from cirloc_shared.site import Receiver, Site, read_site

log = logging.getLogger(__name__)

FORMAT = 1
MARKER = "deployment.json"
CREDENTIALS = "${CREDENTIALS_DIRECTORY}"
MAP_PASSWORD = "map-password"
USB_SERIAL_DRIVERS = {"ttyACM": "cdc_acm", "ttyUSB": "usbserial"}  # by the name of their devices


@dataclass(frozen=True, slots=True)
class Settings:
    certs: Path | None = None
    insecure: bool = False
    capture: bool = False
    history: bool = False
    prefix: Path = Path("/opt/cirloc")  # the virtual environment on each host


@dataclass(frozen=True, slots=True)
class Service:
    host: str
    name: str
    command: list[str]
    bundle: Bundle | None = None
    public: dict[str, bytes] = field(default_factory=dict)  # files, by name
    # Only root can read these. systemd hands the service a copy, in CREDENTIALS.
    secret: dict[str, bytes] = field(default_factory=dict)
    device: str | None = None  # the serial port that it reads


def deploy(
    site_file: Path, bundle_path: Path | None, out: Path, settings: Settings, force: bool = False
) -> dict[str, list[str]]:
    """Write a folder for each host, and return the names of each one's units."""
    check_output(out, force, MARKER)
    if not settings.prefix.is_absolute():
        raise CirlocError(f"--prefix {settings.prefix} is not an absolute path")
    site, bundle = read_site(site_file), _fitted(bundle_path, site_file)
    earlier = sorted(out.glob(f"*/etc/cirloc/*/{MAP_PASSWORD}"))
    password = earlier[0].read_bytes() if earlier else f"{secrets.token_urlsafe(18)}\n".encode()
    try:
        plan = _Plan(site, bundle, settings)
    except CirlocError as error:
        raise CirlocError(f"{site_file}: {error}") from error
    services = [*plan.agents(), *plan.servers(password), *plan.proxy()]
    hosts: dict[str, list[str]] = {}
    with atomic(out, force, MARKER) as draft:
        draft.chmod(0o700)
        for service in services:
            host = service.host.replace(":", "_")
            hosts.setdefault(host, []).append(_write(draft / host, service))
        for host, units in hosts.items():
            _write_common(draft / host, units, settings.prefix)
        shards = [str(address) for address in plan.shards]
        summary = {"format": FORMAT, "bundle": bundle_path and bundle.id, "shards": shards}
        (draft / MARKER).write_text(json.dumps({**summary, "hosts": hosts}, indent=1) + "\n")
    return hosts


def _fitted(bundle_path: Path | None, site_file: Path) -> Bundle:
    """The site file's site, with the bundle's model if there is one."""
    wanted = Bundle.of_site_file(site_file)
    bundle = edited(Bundle.read(bundle_path), wanted.manifest) if bundle_path else wanted
    if pending := ", ".join(bundle.manifest.calibration.pending_receivers):
        log.warning("new or moved, and so left out until the server has their timing: %s", pending)
    return bundle


class _Plan:
    def __init__(self, site: Site, bundle: Bundle, settings: Settings) -> None:
        self._site, self._bundle, self._settings = site, bundle, settings
        self._servers = [Address.parse(server.address) for server in site.servers]
        require(self._servers, "servers", "missing; add a [[servers]] table with an address")
        several = len(self._servers) > 1
        require(site.proxy or not several, "proxy", "missing; several servers need HAProxy")
        require(several or not site.proxy, "proxy", "needs two [[servers]] or more")
        first = Address.parse(site.proxy) if site.proxy else self._servers[0]
        self.shards = [Address(first.host, first.port + i) for i in range(len(self._servers))]
        ports = [("TCP", a.host, a.port) for a in self._servers]
        ports += [("TCP", a.host, a.port) for a in self.shards if site.proxy]
        for address, server in zip(self._servers, site.servers, strict=True):
            extras = filter(None, (server.map, server.metrics))
            ports += [("TCP", address.host, Address.parse(each).port) for each in extras]
        devices = []
        for i, receiver in enumerate(site.receivers):
            given = receiver.listen or receiver.source
            require(given, f"receivers[{i}].listen", "missing; its agent needs it, or a source")
            listen = _input(receiver)
            if isinstance(listen, SerialPort):
                devices.append((receiver.host or receiver.name, listen.device))
                continue
            safe = receiver.fpga or listen.is_loopback or settings.insecure
            require(safe, f"receivers[{i}].fpga", "missing; anyone could send it windows")
            # Boards that broadcast may share a port: their agents tell them apart by `fpga`.
            kind = f"UDP {listen.host} {receiver.fpga if receiver.source else ''}"
            ports.append((kind, receiver.host or receiver.name, listen.port))
        for (host, device), count in Counter(devices).items():
            require(count == 1, host, f"{device} is used {count} times")
        for (_, host, port), count in Counter(ports).items():
            require(count == 1, host, f"port {port} is used {count} times")
            require(1024 <= port <= 0xFFFF, host, f"port {port} is not from 1024 to 65535")
        maps = [Address.parse(server.map) for server in site.servers if server.map]
        local = all(address.is_loopback for address in [first, *self._servers, *maps])
        if not (local or settings.certs or settings.insecure):
            raise CirlocError(
                "a server off loopback needs TLS: give --certs from `cirloc certs`, or --insecure"
            )

    def agents(self) -> Iterator[Service]:
        for receiver in self._site.receivers:
            identity = f"agent:{receiver.name}"
            name = folder_name(identity)
            options = [f"--receiver={receiver.name}"]
            options += [f"--listen={receiver.listen}"] * bool(receiver.listen)
            options += [f"--source={receiver.source}"] * bool(receiver.source)
            options += [f"--fpga={receiver.fpga}"] * bool(receiver.fpga)
            options += [f"--central={address}" for address in self.shards]
            options += [f"--capture=/var/lib/cirloc/{name}/captures"] * self._settings.capture
            part = self._bundle.part(receiver.name)
            host = receiver.host or file_name(receiver.name)
            command = self._command("edge-agent", name, options)
            device = port.device if isinstance(port := _input(receiver), SerialPort) else None
            secret = self._identity(identity)
            yield Service(host, name, command, part, {}, secret, device)

    def servers(self, password: bytes) -> Iterator[Service]:
        bundle, settings = self._bundle, self._settings
        for i, (address, server) in enumerate(zip(self._servers, self._site.servers, strict=True)):
            name = f"server-{i}" if len(self._servers) > 1 else "server"
            secret = self._identity(SERVER)
            options = [f"--listen={_bound(address)}", f"--state=/var/lib/cirloc/{name}/state"]
            options += [f"--history=/var/lib/cirloc/{name}/history"] * settings.history
            options += [f"--metrics={server.metrics}"] * bool(server.metrics)
            if server.map:
                options.append(f"--map={_bound(Address.parse(server.map))}")
                options.append(f"--map-password-file={CREDENTIALS}/{MAP_PASSWORD}")
                secret[MAP_PASSWORD] = password
            command = self._command("central-server", name, options)
            yield Service(address.host, name, command, bundle, {}, secret)

    def proxy(self) -> Iterator[Service]:
        if self._site.proxy:
            secret = self._identity(PROXY)
            if secret:
                secret["identity.pem"] = secret.pop("cert.pem") + secret.pop("key.pem")
            first, receivers = _bound(self.shards[0]), len(self._site.receivers)
            text = haproxy.configuration(first, self._servers, receivers, bool(secret))
            own, public = f"/etc/cirloc/{PROXY}", {"haproxy.cfg": text.encode()}
            command = ["/usr/sbin/haproxy", "-db", "-f", f"{own}/haproxy.cfg"]
            if names := haproxy.host_names(self._servers):
                public["follow-names.sh"] = _template("follow-names.sh").encode()
                command = ["/bin/sh", f"{own}/follow-names.sh", f"{own}/haproxy.cfg", *names]
            yield Service(self.shards[0].host, PROXY, command, None, public, secret)

    def _command(self, program: str, name: str, options: list[str]) -> list[str]:
        settings = self._settings
        security = [f"--tls={CREDENTIALS}"] * bool(settings.certs)
        security += ["--insecure"] * settings.insecure
        source = f"/etc/cirloc/{name}/bundle"
        return [str(settings.prefix / "bin" / program), source, *options, *security]

    def _identity(self, identity: str) -> dict[str, bytes]:
        if self._settings.certs is None:
            return {}
        folder = self._settings.certs / folder_name(identity)
        advice = "run `cirloc certs` with this site file"
        if not all((folder / name).is_file() for name in TLS_FILES):
            raise CirlocError(f"{folder} has no certificate; {advice}")
        certificate = certificates.read_certificate(folder / "cert.pem")
        if certificate.not_valid_after_utc < datetime.now(UTC):
            raise CirlocError(f"the certificate in {folder} has expired; {advice}")
        for address in [*self._servers, *self.shards] if identity == SERVER else ():
            if str(ip(address.host) or address.host) not in certificates.server_names(certificate):
                raise CirlocError(f"the certificate in {folder} lacks {address.host}; {advice}")
        names = [*TLS_FILES, REVOKED] if (folder / REVOKED).exists() else TLS_FILES
        return {name: (folder / name).read_bytes() for name in names}


def _input(receiver: Receiver) -> SerialPort | Address:
    if receiver.source:
        return parse_source(receiver.source)
    return Address.parse(receiver.listen or "")


def _bound(address: Address) -> Address:
    """On its own host, a name often resolves to loopback, where no one else could reach it."""
    return address if ip(address.host) or address.is_loopback else Address("0.0.0.0", address.port)


def _write(root: Path, service: Service) -> str:
    own, unit = f"etc/cirloc/{service.name}", f"cirloc-{service.name}.service"
    text = Template(_template("unit.service")).substitute(
        name=service.name,
        description=f"cirloc {service.name}",
        command=" \\\n    ".join(map(_quoted, service.command)),
        settings=f"/{own}.env",
        **_device_access(service.device),
        credentials="".join(f"LoadCredential={name}:/{own}/{name}\n" for name in service.secret),
    )
    contents = {
        f"etc/systemd/system/{unit}": text.encode(),
        **{f"{own}/{name}": data for name, data in (service.public | service.secret).items()},
    }
    _write_files(root, contents)
    if service.bundle:
        (root / own / "bundle").mkdir(parents=True)
        service.bundle.write(root / own / "bundle")
    return unit


def _write_common(root: Path, units: list[str], prefix: Path) -> None:
    """What a host has once, and the modes of all its files, whatever the umask."""
    script = _template("install.sh").replace("@PREFIX@", shlex.quote(str(prefix)))
    contents = {
        "install.sh": script.encode(),
        "etc/sysusers.d/cirloc.conf": b'u cirloc - "cirloc" /var/lib/cirloc\n',
    }
    if any(unit.startswith("cirloc-agent-") for unit in units):
        # Its number is low, so that any setting of the host's own prevails.
        contents["etc/sysctl.d/10-cirloc.conf"] = b"net.core.rmem_max = %d\n" % BUFFER_BYTES
    _write_files(root, contents)
    for path in root.rglob("*"):
        secret = path.suffix == ".pem" or path.name == MAP_PASSWORD
        path.chmod(0o755 if path.is_dir() else 0o600 if secret else 0o644)


def _write_files(root: Path, contents: dict[str, bytes]) -> None:
    for name, data in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)


def _template(name: str) -> str:
    return (files("cirloc_deploy") / "templates" / name).read_text()


def _device_access(device: str | None) -> dict[str, str]:
    """A board may get another number when it is plugged in again, so its whole kind is allowed.

    systemd can do that only for drivers that are loaded when the unit starts.
    """
    if device is None:
        return {"needs": "network-online.target", "devices": "PrivateDevices=yes"}
    drivers = [f"modprobe@{driver}.service" for driver in USB_SERIAL_DRIVERS.values()]
    allowed = [_quoted(device), *(f"char-{kind}" for kind in USB_SERIAL_DRIVERS)]
    lines = ["SupplementaryGroups=dialout", *(f"DeviceAllow={each} r" for each in allowed)]
    return {"needs": " ".join(["network-online.target", *drivers]), "devices": "\n".join(lines)}


def _quoted(word: str) -> str:
    """systemd would expand % and $, and split at spaces."""
    ours = word.startswith(("--tls=", "--map-password-file="))
    escaped = word if ours else word.replace("%", "%%").replace("$", "$$")
    return json.dumps(escaped, ensure_ascii=False) if set(word) & set(" \"'\\;") else escaped
