-- Wireshark dissectors for lanai's transport packets (EtherType 0x88b5) and mapper packets (0x700f).
-- Copy this file to Wireshark's personal plugin directory, or pass `-X lua_script:lanai.lua`.
-- docs/wire-format.md specifies the transport packets.

local WIRE_VERSION = 1
local HEADER_LEN = 64
local CRC_LEN = 4
local FIRST_RESERVED_PORT = 0x10000

local OPCODE_NAMES = {
    "Datagram", "PackedSend", "Send", "Write", "Read", "Confirm", "PortControl", "Reply", "Keepalive", "Probe", "Ack",
    "Reset", "Close", "Shutdown",
}
local CAUSE_NAMES = {
    "format", "protection", "length", "disconnected", "remote protection", "no receive", "remote length",
    "unreachable", "peer gone", "closed", "protocol", "cancelled", "device lost", "too many flows",
}
local FLAG_NAMES = { "first", "last", "immediate", "error", "opening", "gap", "busy" }

-- The header fields of all opcodes: name, offset, width in bytes, label, radix, value names and bit mask.
local COMMON_FIELDS = {
    { "version", 0, 1, "Version", base.DEC, nil, 0xf0 },
    { "priority", 0, 1, "Priority", base.DEC, nil, 0x07 },
    { "kind", 1, 1, "Opcode", base.DEC, OPCODE_NAMES },
    { "flags", 2, 1, "Flags", base.HEX },
    { "retransmit_epoch", 3, 1, "Retransmit epoch", base.DEC },
    { "flow", 4, 4, "Flow", base.DEC },
    { "session", 8, 8, "Session", base.HEX },
    { "sequence", 16, 4, "Sequence number", base.DEC },
    { "sequence_len", 20, 4, "Sequence length", base.DEC },
    { "payload_len", 24, 4, "Payload length", base.DEC },
    { "timestamp_us", 28, 4, "Timestamp (us)", base.DEC },
    { "source", 32, 4, "Source endpoint", base.HEX },
    { "target", 36, 4, "Target endpoint", base.HEX },
    { "incarnation", 60, 4, "Incarnation", base.HEX },
}

-- The opcode-specific fields: width in bytes, label, radix and value names.
local ARGUMENT_FIELDS = {
    region_key = { 4, "Region key", base.HEX },
    sink_key = { 4, "Sink key", base.HEX },
    remaining_len = { 4, "Remaining message length", base.DEC },
    read_len = { 4, "Read length", base.DEC },
    address = { 8, "Address", base.HEX },
    sink_offset = { 8, "Offset in the sink buffer", base.DEC },
    immediate = { 4, "Immediate data", base.HEX },
    write_len = { 8, "Length of the put", base.DEC },
    remote_data = { 8, "Remote data", base.HEX },
    cause = { 4, "Cause", base.DEC, CAUSE_NAMES },
    delivered_count = { 4, "Delivered records", base.DEC },
}

-- The arguments of each opcode: field name, offset, and the flag that makes the field valid.
local MESSAGE_ARGUMENTS = { { "remaining_len", 44 } }
local ARGUMENTS = {
    Datagram = MESSAGE_ARGUMENTS,
    PackedSend = MESSAGE_ARGUMENTS,
    PortControl = MESSAGE_ARGUMENTS,
    Send = { { "remaining_len", 44 }, { "immediate", 56, "immediate" } },
    Write = { { "region_key", 40 }, { "remaining_len", 44 }, { "address", 48 }, { "immediate", 56, "immediate" } },
    Read = { { "region_key", 40 }, { "read_len", 44 }, { "address", 48 }, { "sink_key", 56 } },
    Confirm = { { "write_len", 40, "immediate" }, { "remote_data", 48, "immediate" }, { "sink_key", 56 } },
    Reply = { { "sink_key", 40 }, { "remaining_len", 44 }, { "sink_offset", 48 }, { "cause", 56, "error" } },
    Reset = { { "cause", 40 }, { "delivered_count", 56 } },
}

local transport = Proto("lanai", "lanai transport")
local fields = {
    payload = ProtoField.bytes("lanai.payload", "Payload"),
    crc = ProtoField.uint32("lanai.crc", "CRC-32", base.HEX),
    message = ProtoField.bytes("lanai.message", "Message"),
    tag = ProtoField.uint64("lanai.tag", "Tag", base.HEX),
}

local function define_integer_field(name, width, label, radix, value_names, mask)
    fields[name] = ProtoField["uint" .. tostring(8 * width)]("lanai." .. name, label, radix, value_names, mask)
end

for _, field in ipairs(COMMON_FIELDS) do
    define_integer_field(field[1], field[3], field[4], field[5], field[6], field[7])
end
for name, field in pairs(ARGUMENT_FIELDS) do
    define_integer_field(name, field[1], field[2], field[3], field[4])
end
for index, name in ipairs(FLAG_NAMES) do
    fields["flag_" .. name] = ProtoField.bool("lanai.flags." .. name, name, 8, nil, math.floor(2 ^ (index - 1)))
end
transport.fields = fields

---@param endpoint integer
---@return string
local function format_endpoint(endpoint)
    if endpoint >= 0x80000000 then return "VI " .. (endpoint % 0x10000) end
    return ({ [0x10000] = "manager", [0x10001] = "offload" })[endpoint] or ("port " .. endpoint)
end

--- Adds the records in a VI's PackedSend packet or in a port's Datagram packet to `tree`.
---@param payload TvbRange
---@param tree TreeItem
---@param is_port boolean
local function add_records(payload, tree, is_port)
    local offset, header_len = 0, is_port and 16 or 8
    while offset + header_len <= payload:len() do
        local has_remote_data = is_port and payload:range(offset + 3, 1):bitfield(6, 1) == 1
        local body_offset = offset + header_len + (has_remote_data and 8 or 0)
        local body_len = payload:range(offset, 2):le_uint()
        if body_offset + body_len > payload:len() then return end
        if is_port then tree:add_le(fields.tag, payload:range(offset + 8, 8)) end
        if body_len > 0 then tree:add(fields.message, payload:range(body_offset, body_len)) end
        offset = body_offset + body_len
    end
end

--- Adds the header fields of a packet with `opcode` to `tree`.
---@param bytes Tvb
---@param tree TreeItem
---@param opcode string
local function add_header(bytes, tree, opcode)
    local is_flag_set = {}
    for _, field in ipairs(COMMON_FIELDS) do
        local name, range = field[1], bytes(field[2], field[3])
        local item = tree:add_le(fields[name], range)
        if name == "flags" then
            for index, flag_name in ipairs(FLAG_NAMES) do
                item:add(fields["flag_" .. flag_name], range)
                is_flag_set[flag_name] = range:bitfield(8 - index, 1) == 1
            end
        end
    end
    for _, argument in ipairs(ARGUMENTS[opcode] or {}) do
        local name, offset, required_flag = argument[1], argument[2], argument[3]
        if not required_flag or is_flag_set[required_flag] then
            tree:add_le(fields[name], bytes(offset, ARGUMENT_FIELDS[name][1]))
        end
    end
end

---@param bytes Tvb
---@param packet Pinfo
---@param root TreeItem
---@return integer
function transport.dissector(bytes, packet, root)
    -- Other protocols share this experimental EtherType, so frames that do not match are left undecoded.
    if bytes:len() < HEADER_LEN + CRC_LEN or bytes(0, 1):bitfield(0, 4) ~= WIRE_VERSION then return 0 end
    local ranges = {}
    for _, field in ipairs(COMMON_FIELDS) do
        ranges[field[1]] = bytes(field[2], field[3])
    end
    local opcode, payload_len = OPCODE_NAMES[ranges.kind:uint()], ranges.payload_len:le_uint()
    local packet_len = HEADER_LEN + payload_len + CRC_LEN
    if not opcode or packet_len > bytes:len() then return 0 end

    local tree = root:add(transport, bytes(0, packet_len))
    add_header(bytes, tree, opcode)
    if payload_len > 0 then
        local payload = bytes(HEADER_LEN, payload_len)
        local item = tree:add(fields.payload, payload)
        local is_port = opcode == "Datagram" and ranges.target:le_uint() < FIRST_RESERVED_PORT
        -- Only the first fragment of a batch is known to start at a record boundary.
        local is_first = ranges.flags:bitfield(7, 1) == 1
        if is_first and (is_port or opcode == "PackedSend") then add_records(payload, item, is_port) end
    end
    tree:add_le(fields.crc, bytes(HEADER_LEN + payload_len, CRC_LEN))

    local summary = string.format("%s flow=%.0f seq=%.0f", opcode, ranges.flow:le_uint(), ranges.sequence:le_uint())
    if opcode ~= "Ack" and opcode ~= "Probe" and opcode ~= "Reset" and opcode ~= "Shutdown" then
        local source, target = format_endpoint(ranges.source:le_uint()), format_endpoint(ranges.target:le_uint())
        summary = string.format("%s len=%d %s -> %s", summary, payload_len, source, target)
    end
    packet.cols.protocol, packet.cols.info = "lanai", summary
    return packet_len
end

local ROUTE_OFFSET = 8
local MAPPER_KIND_NAMES = { "Scout", "Switch", "NIC", "Routes", "Installed" }

local mapper = Proto("lanai_map", "lanai mapper")
local mapper_fields = {
    id = ProtoField.uint32("lanai_map.id", "Probe identifier"),
    origin = ProtoField.uint16("lanai_map.origin", "Mapper's node"),
    turn = ProtoField.int8("lanai_map.turn", "Turn"),
    kind = ProtoField.uint8("lanai_map.kind", "Kind", base.DEC, MAPPER_KIND_NAMES),
    body = ProtoField.bytes("lanai_map.body", "Body"),
}
mapper.fields = mapper_fields

---@param bytes Tvb
---@param packet Pinfo
---@param root TreeItem
---@return integer
function mapper.dissector(bytes, packet, root)
    if bytes:len() <= ROUTE_OFFSET then return 0 end
    local turn_count = bytes(6, 2):uint()
    local kind_offset = ROUTE_OFFSET + turn_count
    if kind_offset >= bytes:len() then return 0 end

    local tree = root:add(mapper, bytes())
    tree:add(mapper_fields.id, bytes(0, 4))
    tree:add(mapper_fields.origin, bytes(4, 2))
    for offset = ROUTE_OFFSET, kind_offset - 1 do tree:add(mapper_fields.turn, bytes(offset, 1)) end
    local kind = bytes(kind_offset, 1)
    tree:add(mapper_fields.kind, kind)
    if kind_offset + 1 < bytes:len() then tree:add(mapper_fields.body, bytes(kind_offset + 1)) end
    packet.cols.protocol = "lanai_map"
    packet.cols.info = string.format("%s, %d turns", MAPPER_KIND_NAMES[kind:uint()] or "Unknown", turn_count)
    return bytes:len()
end

DissectorTable.get("ethertype"):add(0x88b5, transport)
DissectorTable.get("ethertype"):add(0x700f, mapper)
