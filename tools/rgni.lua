-- SPDX-License-Identifier: GPL-2.0
-- Wireshark dissector for rgni's datagrams and frames on RoCEv2, and for rroce's extensions;
-- see wire-protocol.md and provider-extensions.md in Documentation.
--
--     tshark -X lua_script:rgni.lua -r capture.pcap -Y 'rgni or rroce'

local rgni = Proto("rgni", "rgni fabric")
local udp_payload, udp_port = Field.new("udp.payload"), Field.new("udp.dstport")

local ROCE_PORT, BTH, DETH, IETH, ICRC = 4791, 12, 8, 4, 4
local SEND_FIRST, SEND_ONLY, SEND_ONLY_INVALIDATE, DATAGRAM = 0x00, 0x04, 0x17, 0x64
local CONNECTION, PING, INFO, GET_RESPONSE = 0x10, 0x11, 0x12, 0x81

local METHODS = { "Get", "Set", "Send", [GET_RESPONSE] = "GetResp" }
local ATTRIBUTES = { [CONNECTION] = "handshake", [PING] = "ping", [INFO] = "info" }
local HANDSHAKES = { "request", "reply", "confirm", "disown", "refuse", "busy" }
local REFUSALS = { "cookie", "version", "destination", "limits", "shutting down", "partition" }
local RECORDS = { "immediate", "request", "offer", "report", "finish", "words", "errand", "answer", "count" }
local FLOWS = { [0] = "PUT", "GET", "reverse PUT", "reverse GET" }
local VERDICTS = { [0] = "moved", "declined", "corrupt", "aborted" }
local ANSWERS = { [0] = "applied", "forbidden", "contended" }
local OPERATIONS = {
  [0] = "min", "max", "sum", "or", "and", "xor", "write", "read", "compare_swap", "masked_swap", "and_xor",
}
local TYPES = { [0] = "i32", "u32", "i64", "u64", "f32", "f64" }

local fields = {}
local UNSIGNED = { ProtoField.uint8, ProtoField.uint16, [4] = ProtoField.uint32, [8] = ProtoField.uint64 }

-- Makes a field for each { offset, size, name, how }. How is "hex", "address", "bytes", or a table of names.
local function layout(prefix, entries)
  for _, entry in ipairs(entries) do
    local size, name, how = entry[2], entry[3], entry[4]
    local filter, label = "rgni." .. prefix .. "." .. name, name:gsub("_", " ")
    if how == "address" then
      fields[filter] = ProtoField.ipv4(filter, label)
    elseif how == "bytes" then
      fields[filter] = ProtoField.bytes(filter, label)
    elseif not fields[filter] then
      local names = type(how) == "table" and how or nil
      fields[filter] = UNSIGNED[size](filter, label, how == "hex" and base.HEX or base.DEC, names)
    end
    entry.field = fields[filter]
  end
  return entries
end

local ENVELOPE = layout("mad", {
  { 3, 1, "method", METHODS }, { 4, 2, "status", "hex" }, { 8, 8, "tid", "hex" },
  { 16, 2, "attribute", ATTRIBUTES }, { 41, 1, "length" }, { 42, 1, "path_mtu" }, { 43, 1, "path_rate" },
  { 44, 4, "source", "address" }, { 48, 4, "source_service", "hex" },
  { 52, 4, "destination", "address" }, { 56, 4, "destination_service", "hex" },
})
local HANDSHAKE = layout("handshake", {
  { 4, 1, "kind", HANDSHAKES }, { 8, 8, "nonce", "hex" }, { 16, 8, "echo", "hex" },
})
local REFUSAL = layout("handshake", { { 5, 1, "reason", REFUSALS }, { 72, 4, "subject", "address" } })
local HELLO = layout("hello", {
  { 6, 1, "oldest" }, { 7, 1, "newest" }, { 24, 4, "features", "hex" }, { 28, 4, "cookie", "hex" },
  { 32, 8, "incarnation", "hex" }, { 40, 8, "session", "hex" }, { 48, 4, "queue_pair" }, { 52, 4, "psn" },
  { 56, 4, "frame_size" }, { 60, 4, "pause_ms" }, { 64, 2, "timeout" }, { 66, 2, "transfers" },
  { 68, 2, "mtu" }, { 70, 1, "reads" }, { 71, 1, "atomics", "hex" }, { 72, 4, "words" }, { 76, 2, "pkey", "hex" },
})
local VITALS = layout("vitals", {
  { 0, 1, "oldest" }, { 1, 1, "newest" }, { 4, 4, "pause_ms" }, { 8, 8, "incarnation", "hex" },
  { 16, 2, "major" }, { 18, 2, "minor" }, { 20, 2, "patch" }, { 24, 8, "uptime" },
})
local counters = {}
for name in ([[interfaces peers sessions frames_sent frames_received bytes_written bytes_read
    failures timeouts links_lost sessions_resumed protocol_errors]]):gmatch("%S+") do
  counters[#counters + 1] = { 32 + 8 * #counters, 8, name }
end
local COUNTERS = layout("counters", counters)
local CREDITS = layout("credits", { { 0, 2, "returned" }, { 2, 2, "given_up" }, { 4, 1, "flags", "hex" } })
local FRAME = layout("frame", {
  { 0, 1, "version" }, { 1, 1, "flags", "hex" }, { 2, 2, "checksum", "hex" }, { 4, 4, "link", "hex" },
  { 8, 8, "number" }, { 16, 8, "acknowledgement" }, { 24, 4, "pause_ms" }, { 28, 2, "timeout" },
})
local KIND = layout("record", { { 0, 1, "kind", RECORDS } })
local BYTES = layout("record", { { 0, 0, "header", "bytes" }, { 0, 0, "data", "bytes" } })
local FLAGS, LENGTH, TRANSFER = { 1, 1, "flags", "hex" }, { 4, 4, "length" }, { 8, 8, "transfer", "hex" }
-- By kind: the size without a header or data, and the fields.
local BODIES = {
  { 8, layout("record", { LENGTH }) },
  { 16, layout("record", { { 1, 1, "flow", FLOWS }, LENGTH, TRANSFER }) },
  { 32, layout("record", { FLAGS, LENGTH, TRANSFER, { 16, 8, "address", "hex" }, { 24, 4, "key", "hex" }, { 28, 4, "offset" } }) },
  { 24, layout("record", { FLAGS, { 2, 2, "checksum", "hex" }, LENGTH, TRANSFER, { 16, 4, "offset" } }) },
  { 16, layout("record", { FLAGS, { 2, 2, "verdict", VERDICTS }, LENGTH, TRANSFER }) },
  { 16, layout("record", { { 4, 4, "key", "hex" }, { 8, 8, "address", "hex" } }) },
  { 32, layout("record", { FLAGS, { 2, 1, "operation", OPERATIONS }, { 3, 1, "type", TYPES }, { 4, 4, "offset" },
    { 8, 8, "errand" }, { 16, 8, "operand", "hex" }, { 24, 8, "second", "hex" } }) },
  { 24, layout("record", { { 2, 2, "answer", ANSWERS }, { 8, 8, "errand" }, { 16, 8, "old", "hex" } }) },
  { 16, layout("record", { FLAGS }) },
}

local malformed = ProtoExpert.new("rgni.malformed", "Malformed rgni message", expert.group.MALFORMED, expert.severity.ERROR)
rgni.fields, rgni.experts = fields, { malformed }

-- Shows those fields that the packet holds.
local function show(tree, bytes, entries, big_endian)
  for _, entry in ipairs(entries) do
    if entry[1] + entry[2] <= bytes:len() then
      (big_endian and tree.add or tree.add_le)(tree, entry.field, bytes:range(entry[1], entry[2]))
    end
  end
end

local function padded(size)
  return size + -size % 8
end

local function is_datagram(mad)
  return mad:len() == 256 and mad:range(0, 3):uint() == 0x014701 and mad:range(37, 4):uint() == 0x02676e01
end

local function dissect_datagram(tree, mad)
  show(tree, mad, ENVELOPE, true)
  local method, attribute, size = mad:range(3, 1):uint(), mad:range(16, 2):uint(), mad:range(41, 1):uint()
  local summary = (ATTRIBUTES[attribute] or ("attribute 0x%x"):format(attribute)) .. " " .. (METHODS[method] or method)
  if size > 128 or (attribute == CONNECTION and size < 80) then
    tree:add_proto_expert_info(malformed)
  elseif attribute == CONNECTION then
    local payload = mad:range(60, size)
    local kind = HANDSHAKES[payload:range(4, 1):uint()]
    show(tree, payload, HANDSHAKE)
    show(tree, payload, ({ request = HELLO, reply = HELLO, refuse = REFUSAL })[kind] or {})
    return "handshake " .. (kind or "of an unknown kind")
  elseif size > 0 and method == GET_RESPONSE and ATTRIBUTES[attribute] then
    show(tree, mad:range(60, size), VITALS)
    show(tree, mad:range(60, size), COUNTERS)
  elseif size > 0 then
    tree:add(BYTES[2].field, mad:range(60, size))
  end
  return summary
end

-- A send carries no mark, so it is known by the bytes that rgni always leaves zero.
local function is_frame(send)
  if send:len() < 8 or send:range(4, 4):le_uint() > 3 then
    return false
  elseif send:range(4, 1):uint() >= 2 then
    return send:len() == 8
  end
  return send:len() >= 40 and send:range(8, 1):uint() == 1 and send:range(9, 1):uint() < 16
    and send:range(36, 2):le_uint() >= 5 and send:range(38, 2):uint() == 0
end

-- Returns the record's size, or nothing for an unknown kind.
local function dissect_record(tree, rest)
  local kind = rest:range(0, 1):uint()
  if not BODIES[kind] then
    return nil
  end
  local size, entries = BODIES[kind][1], BODIES[kind][2]
  local record = tree:add(rest:range(0, math.min(size, rest:len())), "Record: " .. RECORDS[kind])
  show(record, rest, KIND)
  show(record, rest, entries)
  local parts = { kind <= 2 and rest:range(2, 2):le_uint() or 0, kind == 1 and rest:range(4, 4):le_uint() or 0 }
  for index, length in ipairs(parts) do
    if length > 0 and size < rest:len() then
      record:add(BYTES[index].field, rest:range(size, math.min(length, rest:len() - size)))
    end
    size = size + padded(length)
  end
  return size
end

-- Of a send that takes several packets, only the first is shown.
local function dissect_frame(tree, send, whole)
  show(tree, send, CREDITS)
  if send:len() == 8 then
    return "credit update"
  end
  show(tree, send:range(8), FRAME)
  local at, kinds = 40, {}
  while at + 8 <= send:len() do
    local size = dissect_record(tree, send:range(at))
    if not size then
      tree:add_proto_expert_info(malformed)
      return "frame with an unknown record"
    end
    kinds[#kinds + 1] = RECORDS[send:range(at, 1):uint()]
    at = at + size
  end
  if whole and at ~= send:len() then
    tree:add_proto_expert_info(malformed)
  end
  local numbers = ("frame %s, ack %s"):format(tostring(send:range(16, 8):le_uint64()), tostring(send:range(24, 8):le_uint64()))
  return numbers .. (#kinds > 0 and ": " .. table.concat(kinds, ", ") or "") .. (whole and "" or " ...")
end

local rroce = Proto("rroce", "rroce extensions")
local RECORDS_OPCODE, SACK, PROBE, PROBE_ANSWER = 0xc0, 0xc1, 0xc2, 0xc3
local OPCODES = {
  [0] = "send first", "send middle", "send last", "send last with immediate", "send", "send with immediate",
  "write first", "write middle", "write last", "write last with immediate", "write", "write with immediate",
  "read", "response first", "response middle", "response last", "response", "acknowledge", "atomic response",
  "compare and swap", "fetch and add",
  [0x16] = "send last with invalidate", [0x17] = "send with invalidate", [0x1c] = "flush", [0x1d] = "atomic write",
  [SACK] = "SACK", [PROBE] = "probe", [PROBE_ANSWER] = "probe answer",
}
local extension = {
  asker = ProtoField.uint32("rroce.offer.asker", "asking QP"),
  asked = ProtoField.uint32("rroce.offer.asked", "asked QP"),
  status = ProtoField.uint16("rroce.offer.status", "status", base.HEX),
  version = ProtoField.uint8("rroce.offer.version", "version"),
  extensions = ProtoField.uint8("rroce.offer.extensions", "extensions", base.HEX),
  opcode = ProtoField.uint8("rroce.record.opcode", "opcode", base.HEX, OPCODES),
  size = ProtoField.uint16("rroce.record.size", "size"),
  offset = ProtoField.uint24("rroce.record.offset", "offset"),
  wants_ack = ProtoField.bool("rroce.record.wants_ack", "wants an ACK", 8, nil, 0x80),
  psn = ProtoField.uint24("rroce.record.psn", "PSN"),
  rest = ProtoField.bytes("rroce.record.rest", "further headers and payload"),
  start = ProtoField.uint16("rroce.sack.start", "kept from PSN plus"),
  stop = ProtoField.uint16("rroce.sack.end", "kept to before PSN plus"),
  kinds = ProtoField.uint8("rroce.probe.kinds", "kinds", base.HEX),
  frame = ProtoField.uint16("rroce.probe.size", "size of a full frame"),
}
local bad_record = ProtoExpert.new("rroce.malformed", "Malformed record", expert.group.MALFORMED, expert.severity.ERROR)
rroce.fields, rroce.experts = extension, { bad_record }

local function dissect_offer(root, mad)
  if mad:len() ~= 256 or mad:range(0, 3):uint() ~= 0x014801 or mad:range(37, 3):uint() ~= 0x02676e then
    return nil
  end
  local tree, method, status = root:add(rroce, mad), mad:range(3, 1):uint(), mad:range(4, 2)
  for _, entry in ipairs({ { "status", 4, 2 }, { "asker", 8, 4 }, { "asked", 12, 4 }, { "version", 40, 1 }, { "extensions", 41, 1 } }) do
    tree:add(extension[entry[1]], mad:range(entry[2], entry[3]))
  end
  return method ~= GET_RESPONSE and "offer" or status:uint() == 0 and "answer to an offer" or "offer refused"
end

-- Takes a packet or a record without its ICRC. Returns a summary, and the protocol's name.
local function dissect_packet(root, roce)
  local opcode, padding = roce:range(0, 1):uint(), roce:range(1, 1):bitfield(2, 2)
  local headers = ({ [SEND_FIRST] = 0, [SEND_ONLY] = 0, [SEND_ONLY_INVALIDATE] = IETH, [DATAGRAM] = DETH })[opcode]
  local size = headers and roce:len() - BTH - headers - padding or 0
  if size <= 0 then
    return nil
  end
  local body = roce:range(BTH + headers, size)
  if opcode == DATAGRAM and is_datagram(body) then
    return dissect_datagram(root:add(rgni, body), body), "RGNI"
  elseif opcode == DATAGRAM then
    return dissect_offer(root, body), "RROCE"
  elseif is_frame(body) then
    return dissect_frame(root:add(rgni, body), body, opcode ~= SEND_FIRST), "RGNI"
  end
end

local function dissect_roce_record(tree, record, name)
  local opcode, size = record:range(0, 1):uint(), record:len()
  tree = tree:add(record, "Record: " .. name)
  tree:add(extension.opcode, record:range(0, 1))
  tree:add(extension.size, record:range(2, 2))
  if opcode == PROBE or opcode == PROBE_ANSWER then
    tree:add(extension.kinds, record:range(9, 1))
    tree:add(extension.frame, record:range(10, 2))
    return
  end
  tree:add(extension.offset, record:range(5, 3))
  tree:add(extension.wants_ack, record:range(8, 1))
  tree:add(extension.psn, record:range(9, 3))
  if opcode == SACK then
    for at = BTH, size - 4, 4 do
      tree:add(extension.start, record:range(at, 2))
      tree:add(extension.stop, record:range(at + 2, 2))
    end
  elseif size > BTH then
    tree:add(extension.rest, record:range(BTH))
  end
end

local function dissect_roce_records(root, records)
  local tree, at, summaries, protocol = root:add(rroce, records), 0, {}, "RROCE"
  while at + 4 <= records:len() and records:range(at + 2, 2):uint() ~= 0 do
    local name, size = OPCODES[records:range(at, 1):uint()], records:range(at + 2, 2):uint()
    if not name or size < BTH or at + size > records:len() then
      tree:add_proto_expert_info(bad_record)
      break
    end
    dissect_roce_record(tree, records:range(at, size), name)
    local summary, inner = dissect_packet(root, records:range(at, size))
    summaries[#summaries + 1], protocol, at = summary or name, inner or protocol, at + size
  end
  return table.concat(summaries, "; "), protocol
end

function rgni.dissector(_, packet, root)
  local port, payload = udp_port(), udp_payload()
  if not (port and payload and port.value == ROCE_PORT and payload.len > BTH + ICRC) then
    return
  end
  local roce, summary, protocol = payload.range:range(0, payload.len - ICRC), nil, nil
  if roce:range(0, 1):uint() == RECORDS_OPCODE then
    summary, protocol = dissect_roce_records(root, roce:range(BTH))
  else
    summary, protocol = dissect_packet(root, roce)
  end
  if summary then
    packet.cols.protocol, packet.cols.info = protocol, summary
  end
end

register_postdissector(rgni)
