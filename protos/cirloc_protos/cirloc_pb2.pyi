from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Json(_message.Message):
    __slots__ = ("text",)
    TEXT_FIELD_NUMBER: _ClassVar[int]
    text: bytes
    def __init__(self, text: _Optional[bytes] = ...) -> None: ...

class Up(_message.Message):
    __slots__ = ("hello", "batch", "health", "verdict", "ping", "addresses")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    HEALTH_FIELD_NUMBER: _ClassVar[int]
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    PING_FIELD_NUMBER: _ClassVar[int]
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    batch: Batch
    health: Json
    verdict: Verdict
    ping: Ping
    addresses: Addresses
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., batch: _Optional[_Union[Batch, _Mapping]] = ..., health: _Optional[_Union[Json, _Mapping]] = ..., verdict: _Optional[_Union[Verdict, _Mapping]] = ..., ping: _Optional[_Union[Ping, _Mapping]] = ..., addresses: _Optional[_Union[Addresses, _Mapping]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("protocol", "receiver", "boot_id", "encoder_id", "latents", "latent_type", "has_backlog", "shard", "backlog_s", "ping", "shards")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    RECEIVER_FIELD_NUMBER: _ClassVar[int]
    BOOT_ID_FIELD_NUMBER: _ClassVar[int]
    ENCODER_ID_FIELD_NUMBER: _ClassVar[int]
    LATENTS_FIELD_NUMBER: _ClassVar[int]
    LATENT_TYPE_FIELD_NUMBER: _ClassVar[int]
    HAS_BACKLOG_FIELD_NUMBER: _ClassVar[int]
    SHARD_FIELD_NUMBER: _ClassVar[int]
    BACKLOG_S_FIELD_NUMBER: _ClassVar[int]
    PING_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    receiver: str
    boot_id: str
    encoder_id: str
    latents: int
    latent_type: str
    has_backlog: bool
    shard: int
    backlog_s: int
    ping: Ping
    shards: int
    def __init__(self, protocol: _Optional[int] = ..., receiver: _Optional[str] = ..., boot_id: _Optional[str] = ..., encoder_id: _Optional[str] = ..., latents: _Optional[int] = ..., latent_type: _Optional[str] = ..., has_backlog: bool = ..., shard: _Optional[int] = ..., backlog_s: _Optional[int] = ..., ping: _Optional[_Union[Ping, _Mapping]] = ..., shards: _Optional[int] = ...) -> None: ...

class Ping(_message.Message):
    __slots__ = ("agent_ns", "server_ns")
    AGENT_NS_FIELD_NUMBER: _ClassVar[int]
    SERVER_NS_FIELD_NUMBER: _ClassVar[int]
    agent_ns: int
    server_ns: int
    def __init__(self, agent_ns: _Optional[int] = ..., server_ns: _Optional[int] = ...) -> None: ...

class Batch(_message.Message):
    __slots__ = ("sequence", "encoder_id", "backlog", "has_backlog", "age_us", "watermark", "base", "forget_tags", "new_tags", "tag_index", "time", "latents", "watermark_ns", "in_doubt", "silent", "resting")
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    ENCODER_ID_FIELD_NUMBER: _ClassVar[int]
    BACKLOG_FIELD_NUMBER: _ClassVar[int]
    HAS_BACKLOG_FIELD_NUMBER: _ClassVar[int]
    AGE_US_FIELD_NUMBER: _ClassVar[int]
    WATERMARK_FIELD_NUMBER: _ClassVar[int]
    BASE_FIELD_NUMBER: _ClassVar[int]
    FORGET_TAGS_FIELD_NUMBER: _ClassVar[int]
    NEW_TAGS_FIELD_NUMBER: _ClassVar[int]
    TAG_INDEX_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    LATENTS_FIELD_NUMBER: _ClassVar[int]
    WATERMARK_NS_FIELD_NUMBER: _ClassVar[int]
    IN_DOUBT_FIELD_NUMBER: _ClassVar[int]
    SILENT_FIELD_NUMBER: _ClassVar[int]
    RESTING_FIELD_NUMBER: _ClassVar[int]
    sequence: int
    encoder_id: str
    backlog: bool
    has_backlog: bool
    age_us: int
    watermark: int
    base: int
    forget_tags: bool
    new_tags: bytes
    tag_index: bytes
    time: bytes
    latents: bytes
    watermark_ns: int
    in_doubt: bool
    silent: bool
    resting: bool
    def __init__(self, sequence: _Optional[int] = ..., encoder_id: _Optional[str] = ..., backlog: bool = ..., has_backlog: bool = ..., age_us: _Optional[int] = ..., watermark: _Optional[int] = ..., base: _Optional[int] = ..., forget_tags: bool = ..., new_tags: _Optional[bytes] = ..., tag_index: _Optional[bytes] = ..., time: _Optional[bytes] = ..., latents: _Optional[bytes] = ..., watermark_ns: _Optional[int] = ..., in_doubt: bool = ..., silent: bool = ..., resting: bool = ...) -> None: ...

class Addresses(_message.Message):
    __slots__ = ("addresses",)
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    addresses: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, addresses: _Optional[_Iterable[str]] = ...) -> None: ...

class Verdict(_message.Message):
    __slots__ = ("encoder_id", "problem")
    ENCODER_ID_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    encoder_id: str
    problem: str
    def __init__(self, encoder_id: _Optional[str] = ..., problem: _Optional[str] = ...) -> None: ...

class Down(_message.Message):
    __slots__ = ("ack", "offer", "switch", "pong", "ask", "record")
    ACK_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    SWITCH_FIELD_NUMBER: _ClassVar[int]
    PONG_FIELD_NUMBER: _ClassVar[int]
    ASK_FIELD_NUMBER: _ClassVar[int]
    RECORD_FIELD_NUMBER: _ClassVar[int]
    ack: Ack
    offer: BundleFiles
    switch: Switch
    pong: Ping
    ask: Empty
    record: RecordOrder
    def __init__(self, ack: _Optional[_Union[Ack, _Mapping]] = ..., offer: _Optional[_Union[BundleFiles, _Mapping]] = ..., switch: _Optional[_Union[Switch, _Mapping]] = ..., pong: _Optional[_Union[Ping, _Mapping]] = ..., ask: _Optional[_Union[Empty, _Mapping]] = ..., record: _Optional[_Union[RecordOrder, _Mapping]] = ...) -> None: ...

class Ack(_message.Message):
    __slots__ = ("live", "backlog", "backlog_joined", "live_read", "live_unstored", "backlog_unstored", "period_us")
    LIVE_FIELD_NUMBER: _ClassVar[int]
    BACKLOG_FIELD_NUMBER: _ClassVar[int]
    BACKLOG_JOINED_FIELD_NUMBER: _ClassVar[int]
    LIVE_READ_FIELD_NUMBER: _ClassVar[int]
    LIVE_UNSTORED_FIELD_NUMBER: _ClassVar[int]
    BACKLOG_UNSTORED_FIELD_NUMBER: _ClassVar[int]
    PERIOD_US_FIELD_NUMBER: _ClassVar[int]
    live: int
    backlog: int
    backlog_joined: int
    live_read: int
    live_unstored: int
    backlog_unstored: int
    period_us: int
    def __init__(self, live: _Optional[int] = ..., backlog: _Optional[int] = ..., backlog_joined: _Optional[int] = ..., live_read: _Optional[int] = ..., live_unstored: _Optional[int] = ..., backlog_unstored: _Optional[int] = ..., period_us: _Optional[int] = ...) -> None: ...

class BundleFiles(_message.Message):
    __slots__ = ("manifest", "files")
    class FilesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    MANIFEST_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    manifest: bytes
    files: _containers.ScalarMap[str, bytes]
    def __init__(self, manifest: _Optional[bytes] = ..., files: _Optional[_Mapping[str, bytes]] = ...) -> None: ...

class Switch(_message.Message):
    __slots__ = ("encoder_id", "counter")
    ENCODER_ID_FIELD_NUMBER: _ClassVar[int]
    COUNTER_FIELD_NUMBER: _ClassVar[int]
    encoder_id: str
    counter: int
    def __init__(self, encoder_id: _Optional[str] = ..., counter: _Optional[int] = ...) -> None: ...

class Changeover(_message.Message):
    __slots__ = ("old_bundle_id", "new_bundle_id", "encoders_changed", "changes")
    OLD_BUNDLE_ID_FIELD_NUMBER: _ClassVar[int]
    NEW_BUNDLE_ID_FIELD_NUMBER: _ClassVar[int]
    ENCODERS_CHANGED_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    old_bundle_id: str
    new_bundle_id: str
    encoders_changed: bool
    changes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, old_bundle_id: _Optional[str] = ..., new_bundle_id: _Optional[str] = ..., encoders_changed: bool = ..., changes: _Optional[_Iterable[str]] = ...) -> None: ...

class EraseRequest(_message.Message):
    __slots__ = ("tag",)
    TAG_FIELD_NUMBER: _ClassVar[int]
    tag: str
    def __init__(self, tag: _Optional[str] = ...) -> None: ...

class Erased(_message.Message):
    __slots__ = ("tag", "in_site", "positions", "events")
    TAG_FIELD_NUMBER: _ClassVar[int]
    IN_SITE_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    tag: int
    in_site: bool
    positions: int
    events: int
    def __init__(self, tag: _Optional[int] = ..., in_site: bool = ..., positions: _Optional[int] = ..., events: _Optional[int] = ...) -> None: ...

class RecordRequest(_message.Message):
    __slots__ = ("seconds", "bytes_per_s", "tags")
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    BYTES_PER_S_FIELD_NUMBER: _ClassVar[int]
    TAGS_FIELD_NUMBER: _ClassVar[int]
    seconds: float
    bytes_per_s: float
    tags: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, seconds: _Optional[float] = ..., bytes_per_s: _Optional[float] = ..., tags: _Optional[_Iterable[int]] = ...) -> None: ...

class RecordOrder(_message.Message):
    __slots__ = ("id", "seconds", "bytes_per_s", "period_s", "taps", "tags")
    ID_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    BYTES_PER_S_FIELD_NUMBER: _ClassVar[int]
    PERIOD_S_FIELD_NUMBER: _ClassVar[int]
    TAPS_FIELD_NUMBER: _ClassVar[int]
    TAGS_FIELD_NUMBER: _ClassVar[int]
    id: str
    seconds: float
    bytes_per_s: float
    period_s: float
    taps: int
    tags: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, id: _Optional[str] = ..., seconds: _Optional[float] = ..., bytes_per_s: _Optional[float] = ..., period_s: _Optional[float] = ..., taps: _Optional[int] = ..., tags: _Optional[_Iterable[int]] = ...) -> None: ...

class RawPart(_message.Message):
    __slots__ = ("site", "order", "receiver", "blocks", "tag_share", "incomplete", "last")
    SITE_FIELD_NUMBER: _ClassVar[int]
    ORDER_FIELD_NUMBER: _ClassVar[int]
    RECEIVER_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    TAG_SHARE_FIELD_NUMBER: _ClassVar[int]
    INCOMPLETE_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    site: bytes
    order: str
    receiver: str
    blocks: bytes
    tag_share: float
    incomplete: bool
    last: bool
    def __init__(self, site: _Optional[bytes] = ..., order: _Optional[str] = ..., receiver: _Optional[str] = ..., blocks: _Optional[bytes] = ..., tag_share: _Optional[float] = ..., incomplete: bool = ..., last: bool = ...) -> None: ...

class RawReceipt(_message.Message):
    __slots__ = ("utc_ns", "tag_share")
    UTC_NS_FIELD_NUMBER: _ClassVar[int]
    TAG_SHARE_FIELD_NUMBER: _ClassVar[int]
    utc_ns: int
    tag_share: float
    def __init__(self, utc_ns: _Optional[int] = ..., tag_share: _Optional[float] = ...) -> None: ...

class Subscription(_message.Message):
    __slots__ = ("tags", "late")
    TAGS_FIELD_NUMBER: _ClassVar[int]
    LATE_FIELD_NUMBER: _ClassVar[int]
    tags: _containers.RepeatedScalarFieldContainer[str]
    late: bool
    def __init__(self, tags: _Optional[_Iterable[str]] = ..., late: bool = ...) -> None: ...

class PositionBatch(_message.Message):
    __slots__ = ("tag", "utc_ns", "counter", "position", "radius_m", "tracked", "velocity", "used", "late", "missed", "legend", "z_radius_m", "tracked_radius_m", "time_in_doubt")
    TAG_FIELD_NUMBER: _ClassVar[int]
    UTC_NS_FIELD_NUMBER: _ClassVar[int]
    COUNTER_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    RADIUS_M_FIELD_NUMBER: _ClassVar[int]
    TRACKED_FIELD_NUMBER: _ClassVar[int]
    VELOCITY_FIELD_NUMBER: _ClassVar[int]
    USED_FIELD_NUMBER: _ClassVar[int]
    LATE_FIELD_NUMBER: _ClassVar[int]
    MISSED_FIELD_NUMBER: _ClassVar[int]
    LEGEND_FIELD_NUMBER: _ClassVar[int]
    Z_RADIUS_M_FIELD_NUMBER: _ClassVar[int]
    TRACKED_RADIUS_M_FIELD_NUMBER: _ClassVar[int]
    TIME_IN_DOUBT_FIELD_NUMBER: _ClassVar[int]
    tag: _containers.RepeatedScalarFieldContainer[int]
    utc_ns: _containers.RepeatedScalarFieldContainer[int]
    counter: _containers.RepeatedScalarFieldContainer[int]
    position: _containers.RepeatedScalarFieldContainer[float]
    radius_m: _containers.RepeatedScalarFieldContainer[float]
    tracked: _containers.RepeatedScalarFieldContainer[float]
    velocity: _containers.RepeatedScalarFieldContainer[float]
    used: bytes
    late: bool
    missed: int
    legend: Legend
    z_radius_m: _containers.RepeatedScalarFieldContainer[float]
    tracked_radius_m: _containers.RepeatedScalarFieldContainer[float]
    time_in_doubt: bytes
    def __init__(self, tag: _Optional[_Iterable[int]] = ..., utc_ns: _Optional[_Iterable[int]] = ..., counter: _Optional[_Iterable[int]] = ..., position: _Optional[_Iterable[float]] = ..., radius_m: _Optional[_Iterable[float]] = ..., tracked: _Optional[_Iterable[float]] = ..., velocity: _Optional[_Iterable[float]] = ..., used: _Optional[bytes] = ..., late: bool = ..., missed: _Optional[int] = ..., legend: _Optional[_Union[Legend, _Mapping]] = ..., z_radius_m: _Optional[_Iterable[float]] = ..., tracked_radius_m: _Optional[_Iterable[float]] = ..., time_in_doubt: _Optional[bytes] = ...) -> None: ...

class Legend(_message.Message):
    __slots__ = ("receivers", "tag_names", "z_assumed", "counter_rate_hz", "counter_bits", "bundle_id", "tag_addresses", "free_clocks")
    class TagNamesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: str
        def __init__(self, key: _Optional[int] = ..., value: _Optional[str] = ...) -> None: ...
    class TagAddressesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: str
        def __init__(self, key: _Optional[int] = ..., value: _Optional[str] = ...) -> None: ...
    RECEIVERS_FIELD_NUMBER: _ClassVar[int]
    TAG_NAMES_FIELD_NUMBER: _ClassVar[int]
    Z_ASSUMED_FIELD_NUMBER: _ClassVar[int]
    COUNTER_RATE_HZ_FIELD_NUMBER: _ClassVar[int]
    COUNTER_BITS_FIELD_NUMBER: _ClassVar[int]
    BUNDLE_ID_FIELD_NUMBER: _ClassVar[int]
    TAG_ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    FREE_CLOCKS_FIELD_NUMBER: _ClassVar[int]
    receivers: _containers.RepeatedScalarFieldContainer[str]
    tag_names: _containers.ScalarMap[int, str]
    z_assumed: bool
    counter_rate_hz: float
    counter_bits: int
    bundle_id: str
    tag_addresses: _containers.ScalarMap[int, str]
    free_clocks: bool
    def __init__(self, receivers: _Optional[_Iterable[str]] = ..., tag_names: _Optional[_Mapping[int, str]] = ..., z_assumed: bool = ..., counter_rate_hz: _Optional[float] = ..., counter_bits: _Optional[int] = ..., bundle_id: _Optional[str] = ..., tag_addresses: _Optional[_Mapping[int, str]] = ..., free_clocks: bool = ...) -> None: ...

class EventRequest(_message.Message):
    __slots__ = ("tags", "after")
    TAGS_FIELD_NUMBER: _ClassVar[int]
    AFTER_FIELD_NUMBER: _ClassVar[int]
    tags: _containers.RepeatedScalarFieldContainer[str]
    after: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, tags: _Optional[_Iterable[str]] = ..., after: _Optional[_Iterable[int]] = ...) -> None: ...

class EventBatch(_message.Message):
    __slots__ = ("id", "utc_ns", "kind", "tag", "zone", "tag_names", "through", "gap")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        ENTER: _ClassVar[EventBatch.Kind]
        LEAVE: _ClassVar[EventBatch.Kind]
        LOST: _ClassVar[EventBatch.Kind]
        FOUND: _ClassVar[EventBatch.Kind]
    ENTER: EventBatch.Kind
    LEAVE: EventBatch.Kind
    LOST: EventBatch.Kind
    FOUND: EventBatch.Kind
    class TagNamesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: str
        def __init__(self, key: _Optional[int] = ..., value: _Optional[str] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    UTC_NS_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    TAG_FIELD_NUMBER: _ClassVar[int]
    ZONE_FIELD_NUMBER: _ClassVar[int]
    TAG_NAMES_FIELD_NUMBER: _ClassVar[int]
    THROUGH_FIELD_NUMBER: _ClassVar[int]
    GAP_FIELD_NUMBER: _ClassVar[int]
    id: _containers.RepeatedScalarFieldContainer[int]
    utc_ns: _containers.RepeatedScalarFieldContainer[int]
    kind: _containers.RepeatedScalarFieldContainer[EventBatch.Kind]
    tag: _containers.RepeatedScalarFieldContainer[int]
    zone: _containers.RepeatedScalarFieldContainer[str]
    tag_names: _containers.ScalarMap[int, str]
    through: int
    gap: bool
    def __init__(self, id: _Optional[_Iterable[int]] = ..., utc_ns: _Optional[_Iterable[int]] = ..., kind: _Optional[_Iterable[_Union[EventBatch.Kind, str]]] = ..., tag: _Optional[_Iterable[int]] = ..., zone: _Optional[_Iterable[str]] = ..., tag_names: _Optional[_Mapping[int, str]] = ..., through: _Optional[int] = ..., gap: bool = ...) -> None: ...

class PositionColumns(_message.Message):
    __slots__ = ("tag", "utc_ns", "counter", "position", "radius_m", "tracked", "velocity", "z_radius_m", "tracked_radius_m")
    TAG_FIELD_NUMBER: _ClassVar[int]
    UTC_NS_FIELD_NUMBER: _ClassVar[int]
    COUNTER_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    RADIUS_M_FIELD_NUMBER: _ClassVar[int]
    TRACKED_FIELD_NUMBER: _ClassVar[int]
    VELOCITY_FIELD_NUMBER: _ClassVar[int]
    Z_RADIUS_M_FIELD_NUMBER: _ClassVar[int]
    TRACKED_RADIUS_M_FIELD_NUMBER: _ClassVar[int]
    tag: bytes
    utc_ns: bytes
    counter: bytes
    position: bytes
    radius_m: bytes
    tracked: bytes
    velocity: bytes
    z_radius_m: bytes
    tracked_radius_m: bytes
    def __init__(self, tag: _Optional[bytes] = ..., utc_ns: _Optional[bytes] = ..., counter: _Optional[bytes] = ..., position: _Optional[bytes] = ..., radius_m: _Optional[bytes] = ..., tracked: _Optional[bytes] = ..., velocity: _Optional[bytes] = ..., z_radius_m: _Optional[bytes] = ..., tracked_radius_m: _Optional[bytes] = ...) -> None: ...
