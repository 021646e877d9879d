-- Streams.
--
--   count           the number of streams
--   visits          zset  cell, by the time at which expiry must next visit it
--   heads:CELL      hash  address -> its header, and that header's checksum
--   pieces:CELL     hash  address .. ' ' .. number -> a piece. The checkpoint is number 1.
--   pinned:CELL     hash  address -> its version, so that one with a damaged header can be removed
--   owners:CELL     hash  owner -> the number of its streams
--   addresses:CELL  zset  address, in order
--   deadlines:CELL  zset  address, by a time never later than its deadline
--   gone:CELL       zset  address, or DAMAGED .. address, by the time at which to forget it
--
-- A step touches `heads` and `pieces` alone.

local COUNT, VISITS = PREFIX .. 'count', PREFIX .. 'visits'
local PAGE = 500 -- streams that one pass handles: the server answers nobody meanwhile

local function deadline_of(header)
  return (struct.unpack('<d', header, 17)) -- as `records.peek`
end

local function piece_count(header)
  return header:byte(PIECES_AT + 1)
end

local function owner_of(address)
  return address:match(' ([^/]*)')
end

local function is_header(sealed, header)
  return sealed and sealed:sub(1, #header) == header
end

local function piece_fields(address, first, last)
  local fields = {}
  for number = first, last do
    fields[#fields + 1] = address .. ' ' .. number
  end
  return unpack(fields)
end

local function count_of_owner(owner)
  local count = 0
  for _, cell in ipairs(call('HKEYS', CELLS)) do
    count = count + (call('HGET', key('owners', cell), owner) or 0)
  end
  return count
end

local function visit_by(cell, time)
  call('ZADD', VISITS, 'LT', time, cell)
end

-- Returns whether that was the last.
local function count_down(hash, field)
  return call('HINCRBY', hash, field, -1) <= 0 and call('HDEL', hash, field)
end

local function release_version(cell, version)
  call('DECR', COUNT)
  if count_down(key('users', cell), version) then
    visit_by(cell, 0)
  end
end

local function remove_stream(cell, address)
  call('HDEL', key('heads', cell), address)
  call('HDEL', key('pieces', cell), piece_fields(address, 1, MOST_PIECES))
  call('ZREM', key('addresses', cell), address)
  call('ZREM', key('deadlines', cell), address)
  local version = call('HGET', key('pinned', cell), address)
  if version then
    call('HDEL', key('pinned', cell), address)
    count_down(key('owners', cell), owner_of(address))
    release_version(cell, version)
  end
end

-- In place of any earlier stream.
local function add_stream(cell, address, version, sealed, checkpoint)
  if call('HEXISTS', key('pinned', cell), address) == 1 then
    remove_stream(cell, address)
  end
  call('HSET', key('heads', cell), address, sealed)
  call('HSET', key('pieces', cell), address .. ' 1', checkpoint)
  call('HSET', key('pinned', cell), address, version)
  call('ZADD', key('addresses', cell), 0, address)
  call('ZADD', key('deadlines', cell), deadline_of(sealed), address)
  call('ZREM', key('gone', cell), address, DAMAGED .. address)
  call('HINCRBY', key('owners', cell), owner_of(address), 1)
  call('HINCRBY', key('users', cell), version, 1)
  call('INCR', COUNT)
  visit_by(cell, deadline_of(sealed))
end

local function remember(cell, name, forget_at)
  call('ZADD', key('gone', cell), forget_at, name)
  visit_by(cell, forget_at)
end

local function expire_streams(cell, now)
  local due = call('ZRANGE', key('deadlines', cell), 0, now, 'BYSCORE', 'LIMIT', 0, PAGE)
  for _, address in ipairs(due) do
    local sealed = call('HGET', key('heads', cell), address)
    if sealed and #sealed > HEADER_SIZE and deadline_of(sealed) > now then
      call('ZADD', key('deadlines', cell), deadline_of(sealed), address)
    else
      remove_stream(cell, address)
      remember(cell, address, now + REMEMBER_EXPIRED)
    end
  end
  local forgotten = call('ZCOUNT', key('gone', cell), 0, now)
  if forgotten > 0 then
    call('ZREMRANGEBYRANK', key('gone', cell), 0, math.min(forgotten, PAGE) - 1)
  end
end

function drop_streams(cell)
  call('DECRBY', COUNT, call('HLEN', key('pinned', cell)))
  local kinds = { 'users', 'heads', 'pieces', 'pinned', 'owners', 'addresses', 'deadlines', 'gone' }
  for _, kind in ipairs(kinds) do
    call('UNLINK', key(kind, cell))
  end
  call('ZREM', VISITS, cell)
end

function operations.open_stream(
  cell, address, version, sealed, checkpoint, now, limit, share, limit_over_share)
  local earlier = call('HGET', key('heads', cell), address)
  if earlier and deadline_of(earlier) > tonumber(now) then
    return 'exists'
  end
  if call('HEXISTS', key('versions', cell), version) == 0 then
    return 'no_version'
  end
  if not earlier then
    local count = tonumber(call('GET', COUNT) or 0)
    if count >= tonumber(limit) then
      return 'full'
    end
    if count >= tonumber(limit_over_share)
      and count_of_owner(owner_of(address)) >= tonumber(share) then
      return 'over_share'
    end
  end
  add_stream(cell, address, version, sealed, checkpoint)
  return 'opened'
end

function operations.replace_stream(cell, address, version, sealed, checkpoint, before)
  if not is_header(call('HGET', key('heads', cell), address), before) then
    return 'changed'
  end
  if call('HEXISTS', key('versions', cell), version) == 0 then
    return 'no_version'
  end
  add_stream(cell, address, version, sealed, checkpoint)
  return 'replaced'
end

-- After the cell come the addresses. Returns each stream's sealed header, followed by its pieces.
function operations.read_streams(cell)
  local found = {}
  for i = 3, #ARGV do
    local sealed = call('HGET', key('heads', cell), ARGV[i])
    local record = {}
    if sealed then
      local count = math.max(piece_count(sealed) or 1, 1)
      record = call('HMGET', key('pieces', cell), piece_fields(ARGV[i], 1, count))
      table.insert(record, 1, sealed)
    end
    found[i - 2] = record
  end
  return found
end

-- After the cell come the columns of a `Commit`, whose new headers are sealed.
-- Returns the positions of the streams that have other headers.
function operations.commit_streams(cell)
  local count = (#ARGV - 2) / 4
  local conflicts = {}
  for first = 3, count + 2, PAGE do -- Lua's stack bounds a call's arguments
    local last = math.min(first + PAGE - 1, count + 2)
    local found = call('HMGET', key('heads', cell), unpack(ARGV, first, last))
    local heads, pieces = {}, {}
    for i = first, last do
      local address, before = ARGV[i], ARGV[i + count]
      local after, piece = ARGV[i + 2 * count], ARGV[i + 3 * count]
      if is_header(found[i - first + 1], before) then
        table.insert(heads, address)
        table.insert(heads, after)
        if piece ~= '' then
          table.insert(pieces, address .. ' ' .. piece_count(after))
          table.insert(pieces, piece)
        end
        if piece_count(after) < piece_count(before) then -- a checkpoint ends the log
          call('HDEL', key('pieces', cell), piece_fields(address, 2, piece_count(before)))
        end
      else
        table.insert(conflicts, i - 3)
      end
    end
    if #heads > 0 then
      call('HSET', key('heads', cell), unpack(heads))
    end
    if #pieces > 0 then
      call('HSET', key('pieces', cell), unpack(pieces))
    end
  end
  return conflicts
end

-- Unless it has changed since `sealed` was read. Returns 1 if it was removed.
function operations.remove_damaged(cell, address, sealed, now)
  if call('HGET', key('heads', cell), address) ~= sealed then
    return 0
  end
  remove_stream(cell, address)
  remember(cell, DAMAGED .. address, now + REMEMBER_DAMAGED)
  return 1
end

function operations.close_stream(cell, address, header)
  if not is_header(call('HGET', key('heads', cell), address), header) then
    return 0
  end
  remove_stream(cell, address)
  return 1
end

function operations.list_streams(cell, after, limit)
  local found = call('ZRANGE', key('addresses', cell), '(' .. after, '+', 'BYLEX', 'LIMIT', 0, limit)
  for i, address in ipairs(found) do
    found[i] = { address, call('HGET', key('heads', cell), address) or '' }
  end
  return found
end

function operations.count_streams()
  return of_every_cell('HLEN', 'pinned')
end

-- Does a page of one cell's chores. Returns 0 if none were due.
function operations.expire_some(now)
  local cell = call('ZRANGE', VISITS, 0, now, 'BYSCORE', 'LIMIT', 0, 1)[1]
  if not cell then
    return 0
  end
  expire_streams(cell, tonumber(now))
  drop_unused_versions(cell)
  call('ZREM', VISITS, cell)
  for _, kind in ipairs({ 'deadlines', 'gone' }) do
    local time = call('ZRANGE', key(kind, cell), 0, 0, 'WITHSCORES')[2]
    if time then
      visit_by(cell, time)
    end
  end
  return 1
end
