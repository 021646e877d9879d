-- Streams.
--
--   count          the number of streams
--   chores         zset  name, by the time at which expiry must next visit the cell
--   records:CELL   hash  id -> record, and id .. SEAL -> its checksums (`seals.py`)
--   headers:CELL   hash  id -> the record's header, so that no script has to load a state
--   ids:CELL       zset  id, in order
--   owned:CELL     zset  owner .. '\0' .. id, in order
--   due:CELL       zset  id, by a time never later than its deadline
--   expired:CELL   zset  id, or id .. DAMAGED, by the time at which to forget it
--
-- A step touches `records` and `headers` alone.
-- Replicas of the first release may run beside these. They know nothing of seals or of `owned`.

local COUNT, CHORES = PREFIX .. 'count', PREFIX .. 'chores'
local PAGE = 500 -- streams that one pass handles: the server answers nobody meanwhile

local function deadline_and_version(header)
  local _, _, deadline, _, version = struct.unpack('<I8I8ddc32', header) -- as `records.peek`
  return deadline, version:match('^%Z*')
end

local function owner_prefix(header)
  return header:sub(133, 196):match('^%Z*') .. '\0' -- as `records.peek`
end

local function header_in_record(cell, id)
  local record = call('HGET', key('records', cell), id)
  return record and record:sub(1, HEADER_SIZE)
end

-- `copy` is what `headers` holds. Where that differs, the record decides: the copy may be damaged.
local function has_header(cell, id, header, copy)
  return copy == header or (copy and header_in_record(cell, id) == header)
end

local function count_of_owner(prefix)
  local count = 0
  for _, cell in ipairs(call('HKEYS', CELLS)) do
    count = count + call('ZLEXCOUNT', key('owned', cell), '[' .. prefix, '(' .. prefix .. '\255')
  end
  return count
end

local function visit_by(cell, time)
  call('ZADD', CHORES, 'LT', time, cell)
end

local function remove_stream(cell, id, header)
  call('HDEL', key('records', cell), id, id .. SEAL)
  call('HDEL', key('headers', cell), id)
  call('ZREM', key('ids', cell), id)
  call('ZREM', key('owned', cell), owner_prefix(header) .. id)
  call('ZREM', key('due', cell), id)
  call('DECR', COUNT)
  local _, version = deadline_and_version(header)
  if call('HINCRBY', key('users', cell), version, -1) <= 0 then
    call('HDEL', key('users', cell), version)
    visit_by(cell, 0)
  end
end

local function expire_streams(cell, now)
  for _, id in ipairs(call('ZRANGE', key('due', cell), 0, now, 'BYSCORE', 'LIMIT', 0, PAGE)) do
    local header = call('HGET', key('headers', cell), id)
    local deadline = deadline_and_version(header)
    if deadline > now then
      call('ZADD', key('due', cell), deadline, id)
    else
      remove_stream(cell, id, header)
      call('ZADD', key('expired', cell), now + REMEMBER_EXPIRED, id)
    end
  end
  local forgotten = call('ZCOUNT', key('expired', cell), 0, now)
  if forgotten > 0 then
    call('ZREMRANGEBYRANK', key('expired', cell), 0, math.min(forgotten, PAGE) - 1)
  end
end

function drop_streams(cell)
  call('DECRBY', COUNT, call('HLEN', key('headers', cell)))
  for _, kind in ipairs({ 'users', 'records', 'headers', 'ids', 'owned', 'due', 'expired' }) do
    call('UNLINK', key(kind, cell))
  end
  call('ZREM', CHORES, cell)
end

function operations.open_stream(cell, id, record, seal, now, limit, share, limit_over_share)
  local earlier = call('HGET', key('headers', cell), id)
  local live = earlier and header_in_record(cell, id)
  if live and deadline_and_version(live) > tonumber(now) then
    return 'exists'
  end
  local deadline, version = deadline_and_version(record)
  if call('HEXISTS', key('versions', cell), version) == 0 then
    return 'no_version'
  end
  local count = tonumber(call('GET', COUNT) or 0)
  local owner = owner_prefix(record)
  if earlier then
    remove_stream(cell, id, earlier)
  elseif count >= tonumber(limit) then
    return 'full'
  elseif count >= tonumber(limit_over_share) and count_of_owner(owner) >= tonumber(share) then
    return 'over_share'
  end
  call('HSET', key('records', cell), id, record, id .. SEAL, seal)
  call('ZADD', key('owned', cell), 0, owner .. id)
  call('HSET', key('headers', cell), id, record:sub(1, HEADER_SIZE))
  call('ZADD', key('ids', cell), 0, id)
  call('ZADD', key('due', cell), deadline, id)
  call('ZREM', key('expired', cell), id, id .. DAMAGED)
  call('HINCRBY', key('users', cell), version, 1)
  call('INCR', COUNT)
  visit_by(cell, deadline)
  return 'opened'
end

-- After the cell come all the ids, the headers that they must have, their new records, and the
-- seals of those. Returns the positions of the streams that have other headers.
function operations.commit_streams(cell)
  local count = (#ARGV - 2) / 4
  local conflicts = {}
  for first = 3, count + 2, PAGE do -- Lua's stack bounds a call's arguments
    local last = math.min(first + PAGE - 1, count + 2)
    local found = call('HMGET', key('headers', cell), unpack(ARGV, first, last))
    local records, headers, n = {}, {}, 0
    for i = first, last do
      local id = ARGV[i]
      if has_header(cell, id, ARGV[i + count], found[i - first + 1]) then
        local record = ARGV[i + 2 * count]
        records[2 * n + 1], records[2 * n + 2] = id, record
        records[2 * n + 3], records[2 * n + 4] = id .. SEAL, ARGV[i + 3 * count]
        headers[n + 1], headers[n + 2] = id, record:sub(1, HEADER_SIZE)
        n = n + 2
      else
        conflicts[#conflicts + 1] = i - 3
      end
    end
    if n > 0 then
      call('HSET', key('records', cell), unpack(records))
      call('HSET', key('headers', cell), unpack(headers))
    end
  end
  return conflicts
end

-- For records that do not match their seals. After the time come three arguments for each: its id,
-- its header as read, and 1 if the seal was made for that header. Removes those that are damaged.
-- Returns how many are sound, and the ids of the damaged ones. The others have changed since.
function operations.examine_streams(cell, now)
  local sound = 0
  local damaged = {}
  for i = 4, #ARGV, 3 do
    local id, header, seal_is_current = ARGV[i], ARGV[i + 1], ARGV[i + 2] == '1'
    local copy = call('HGET', key('headers', cell), id)
    if copy == header and not seal_is_current then -- the first release wrote it
      sound = sound + 1
    elseif header_in_record(cell, id) == header then
      if copy then
        remove_stream(cell, id, copy)
      else
        call('HDEL', key('records', cell), id, id .. SEAL)
      end
      call('ZADD', key('expired', cell), now + REMEMBER_DAMAGED, id .. DAMAGED)
      visit_by(cell, now + REMEMBER_DAMAGED)
      damaged[#damaged + 1] = id
    end
  end
  return { sound, damaged }
end

-- Returns the cells whose `owned` must be made anew.
function operations.clear_stale_owners()
  local stale = {}
  for _, cell in ipairs(call('HKEYS', CELLS)) do
    if call('ZCARD', key('owned', cell)) ~= call('ZCARD', key('ids', cell)) then
      call('UNLINK', key('owned', cell))
      stale[#stale + 1] = cell
    end
  end
  return stale
end

-- Returns the last id of a page, or nil after the last page.
function operations.index_some_owners(cell, after)
  local ids = call('ZRANGE', key('ids', cell), '(' .. after, '+', 'BYLEX', 'LIMIT', 0, PAGE)
  for _, id in ipairs(ids) do
    call('ZADD', key('owned', cell), 0, owner_prefix(call('HGET', key('headers', cell), id)) .. id)
  end
  return ids[#ids] or false
end

function operations.close_stream(cell, id, header)
  if not has_header(cell, id, header, call('HGET', key('headers', cell), id)) then
    return 0
  end
  remove_stream(cell, id, header)
  return 1
end

function operations.list_streams(cell, after, limit)
  local found = call('ZRANGE', key('ids', cell), '(' .. after, '+', 'BYLEX', 'LIMIT', 0, limit)
  for i, id in ipairs(found) do
    found[i] = { id, call('HGET', key('headers', cell), id) }
  end
  return found
end

function operations.count_streams()
  return of_every_cell('HLEN', 'headers')
end

-- Does a page of one cell's chores. Returns 0 if none were due.
function operations.expire_some(now)
  local cell = call('ZRANGE', CHORES, 0, now, 'BYSCORE', 'LIMIT', 0, 1)[1]
  if not cell then
    return 0
  end
  expire_streams(cell, tonumber(now))
  drop_unused_versions(cell)
  call('ZREM', CHORES, cell)
  for _, kind in ipairs({ 'due', 'expired' }) do
    local time = call('ZRANGE', key(kind, cell), 0, 0, 'WITHSCORES')[2]
    if time then
      visit_by(cell, time)
    end
  end
  return 1
end
