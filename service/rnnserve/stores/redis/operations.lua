-- Every change to the store in Redis, and each read that spans keys. ARGV[1] names the operation.
-- `store.py` puts PREFIX, HEADER_SIZE and REMEMBER_EXPIRED before this text.
--
--   cells          hash  name -> its record, as JSON
--   count          the number of streams
--   revision       grows with each change to `cells` or to a cell's `versions`
--   chores         zset  name, by the time at which the sweep must next visit the cell
--   saved:UPLOAD   list  the parts of a saved cell
--   versions:CELL  hash  version -> its UPLOAD
--   users:CELL     hash  version -> the number of its streams
--   records:CELL   hash  id -> record
--   headers:CELL   hash  id -> the record's header, so that no script has to load a state
--   ids:CELL       zset  id, in order
--   due:CELL       zset  id, by a time never later than its deadline
--   expired:CELL   zset  id, by the time at which to forget it
--
-- A step touches `records` and `headers` alone.

local call = redis.call
local CELLS, COUNT, CHORES = PREFIX .. 'cells', PREFIX .. 'count', PREFIX .. 'chores'
local PAGE = 500 -- streams that one pass handles: the server answers nobody meanwhile
local ABANDONED = 600 -- seconds after which an unfinished upload goes

local function key(kind, name)
  return PREFIX .. kind .. ':' .. name
end

local function deadline_and_version(header)
  local _, _, deadline, _, version = struct.unpack('<I8I8ddc32', header) -- as `records.peek`
  return deadline, version:match('^%Z*')
end

local function visit_by(cell, time)
  call('ZADD', CHORES, 'LT', time, cell)
end

local function revise()
  local time = call('TIME') -- as a start, so that a store that was emptied repeats no revision
  call('SET', PREFIX .. 'revision', string.format('%s%06d', time[1], time[2]), 'NX')
  call('INCR', PREFIX .. 'revision')
end

local function drop_version(cell, version)
  local upload = call('HGET', key('versions', cell), version)
  if upload then
    call('UNLINK', key('saved', upload))
    call('HDEL', key('versions', cell), version)
    revise()
  end
end

local function drop_unused_versions(cell)
  local current = cjson.decode(call('HGET', CELLS, cell)).version
  for _, version in ipairs(call('HKEYS', key('versions', cell))) do
    if version ~= current and call('HEXISTS', key('users', cell), version) == 0 then
      drop_version(cell, version)
    end
  end
end

local function remove_stream(cell, id, header)
  call('HDEL', key('records', cell), id)
  call('HDEL', key('headers', cell), id)
  call('ZREM', key('ids', cell), id)
  call('ZREM', key('due', cell), id)
  call('DECR', COUNT)
  local _, version = deadline_and_version(header)
  if call('HINCRBY', key('users', cell), version, -1) == 0 then
    call('HDEL', key('users', cell), version)
    visit_by(cell, 0)
  end
end

local function expire_some(cell, now)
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

-- Pairs of a cell's name and what the command says of its key of this kind.
local function of_every_cell(command, kind)
  local found = call('HKEYS', CELLS)
  for i, cell in ipairs(found) do
    found[i] = { cell, call(command, key(kind, cell)) }
  end
  return found
end

local operations = {}

function operations.create_cell(cell, record)
  revise()
  return call('HSETNX', CELLS, cell, record)
end

function operations.add_part(upload, part)
  call('RPUSH', key('saved', upload), part)
  return call('EXPIRE', key('saved', upload), ABANDONED)
end

function operations.replace_cell(cell, record, same_descriptor, upload, parts)
  local fields, earlier = cjson.decode(record), call('HGET', CELLS, cell)
  if same_descriptor == '1'
    and not (earlier and cjson.decode(earlier).descriptor == fields.descriptor) then
    call('UNLINK', key('saved', upload))
    return 'refused'
  end
  if parts ~= '0' then
    if call('LLEN', key('saved', upload)) ~= tonumber(parts) then
      return 'incomplete'
    end
    call('PERSIST', key('saved', upload))
    drop_version(cell, fields.version)
    call('HSET', key('versions', cell), fields.version, upload)
  end
  call('HSET', CELLS, cell, record)
  revise()
  drop_unused_versions(cell)
  return 'replaced'
end

function operations.delete_cell(cell)
  for _, version in ipairs(call('HKEYS', key('versions', cell))) do
    drop_version(cell, version)
  end
  call('DECRBY', COUNT, call('HLEN', key('headers', cell)))
  for _, kind in ipairs({ 'users', 'records', 'headers', 'ids', 'due', 'expired' }) do
    call('UNLINK', key(kind, cell))
  end
  call('ZREM', CHORES, cell)
  revise()
  return call('HDEL', CELLS, cell)
end

function operations.open_stream(cell, id, record, now, limit)
  local earlier = call('HGET', key('headers', cell), id)
  if earlier and deadline_and_version(earlier) > tonumber(now) then
    return 'exists'
  end
  local deadline, version = deadline_and_version(record)
  if call('HEXISTS', key('versions', cell), version) == 0 then
    return 'no_version'
  end
  if earlier then
    remove_stream(cell, id, earlier)
  elseif tonumber(call('GET', COUNT) or 0) >= tonumber(limit) then
    return 'full'
  end
  call('HSET', key('records', cell), id, record)
  call('HSET', key('headers', cell), id, record:sub(1, HEADER_SIZE))
  call('ZADD', key('ids', cell), 0, id)
  call('ZADD', key('due', cell), deadline, id)
  call('ZREM', key('expired', cell), id)
  call('HINCRBY', key('users', cell), version, 1)
  call('INCR', COUNT)
  visit_by(cell, deadline)
  return 'opened'
end

-- After the cell come all the ids, then the headers that they must have, then their new records.
function operations.commit_streams(cell)
  local count, conflicts = (#ARGV - 2) / 3, {}
  for first = 3, count + 2, PAGE do -- Lua's stack bounds a call's arguments
    local last = math.min(first + PAGE - 1, count + 2)
    local found = call('HMGET', key('headers', cell), unpack(ARGV, first, last))
    local records, headers, n = {}, {}, 0
    for i = first, last do
      if found[i - first + 1] == ARGV[i + count] then
        local id, record = ARGV[i], ARGV[i + 2 * count]
        records[n + 1], records[n + 2] = id, record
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

function operations.close_stream(cell, id, header)
  if call('HGET', key('headers', cell), id) ~= header then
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

function operations.list_all_versions()
  return of_every_cell('HKEYS', 'versions')
end

function operations.count_streams()
  return of_every_cell('HLEN', 'records')
end

-- Does a page of one cell's chores. Returns 0 if none were due.
function operations.sweep_some(now)
  local cell = call('ZRANGE', CHORES, 0, now, 'BYSCORE', 'LIMIT', 0, 1)[1]
  if not cell then
    return 0
  end
  expire_some(cell, tonumber(now))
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

return operations[ARGV[1]](unpack(ARGV, 2, 6))
