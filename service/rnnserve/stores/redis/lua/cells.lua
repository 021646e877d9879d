-- Cells and their versions.
--
--   cells          hash  name -> its record, as JSON
--   histories      hash  name -> its history, as JSON. The first release refuses it in a record.
--   revision       grows with each change to `cells` or to a cell's `versions`
--   saved:UPLOAD   list  the parts of a saved cell
--   versions:CELL  hash  version -> its UPLOAD
--   users:CELL     hash  version -> the number of its streams

local HISTORIES = PREFIX .. 'histories'
local ABANDONED = 600 -- seconds after which an unfinished upload goes

local function revise()
  local time = call('TIME') -- as a start, so that a store that was emptied repeats no revision
  call('SET', PREFIX .. 'revision', string.format('%s%06d', time[1], time[2]), 'NX')
  call('INCR', PREFIX .. 'revision')
end

local function drop_version(cell, version)
  local upload = call('HGET', key('versions', cell), version)
  if upload then
    call('DEL', key('saved', upload)) -- not UNLINK: an upload may be waiting for the room
    call('HDEL', key('versions', cell), version)
    revise()
  end
end

-- The first release deletes a cell and leaves its history.
local function history_of(cell)
  return call('HEXISTS', CELLS, cell) == 1 and call('HGET', HISTORIES, cell) or '[]'
end

local function drop_if_idle(cell, version)
  local record = call('HGET', CELLS, cell)
  if record and cjson.decode(record).version ~= version
    and call('HEXISTS', key('users', cell), version) == 0 then
    drop_version(cell, version)
  end
end

local function drop_unused_versions(cell)
  local is_in_history = {}
  for _, entry in ipairs(cjson.decode(history_of(cell))) do
    is_in_history[entry.version] = true
  end
  for _, version in ipairs(call('HKEYS', key('versions', cell))) do
    if not is_in_history[version] then
      drop_if_idle(cell, version)
    end
  end
end

-- By their values, since two releases need not write equal records as the same text.
local function has_record(cell, expected)
  local record = call('HGET', CELLS, cell)
  if not record then
    return expected.descriptor == ''
  end
  local fields = cjson.decode(record)
  for name, value in pairs(expected) do
    if fields[name] ~= value then
      return false
    end
  end
  return true
end

function operations.create_cell(cell, record)
  revise()
  return call('HSETNX', CELLS, cell, record)
end

function operations.add_part(upload, part)
  call('RPUSH', key('saved', upload), part)
  return call('EXPIRE', key('saved', upload), ABANDONED)
end

function operations.replace_cell(
  cell, record, history, upload, parts, expected_record, expected_history
)
  local fields = cjson.decode(record)
  local is_changed = expected_record
    and not (has_record(cell, cjson.decode(expected_record))
      and history_of(cell) == expected_history)
  local lacks_version = parts == '0' and fields.version ~= cjson.null
    and call('HEXISTS', key('versions', cell), fields.version) == 0
  if is_changed or lacks_version then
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
  call('HSET', HISTORIES, cell, history)
  revise()
  drop_unused_versions(cell)
  return 'replaced'
end

function operations.drop_spares(versions)
  for _, each in ipairs(cjson.decode(versions)) do
    drop_if_idle(each[1], each[2])
  end
end

function operations.delete_cell(cell)
  for _, version in ipairs(call('HKEYS', key('versions', cell))) do
    drop_version(cell, version)
  end
  drop_streams(cell)
  call('HDEL', HISTORIES, cell)
  revise()
  return call('HDEL', CELLS, cell)
end

function operations.read_inventory(cell)
  local record = call('HGET', CELLS, cell)
  return record and {
    record,
    history_of(cell),
    call('HKEYS', key('versions', cell)),
    call('HKEYS', key('users', cell)),
  }
end

function operations.list_inventories()
  local found = call('HKEYS', CELLS)
  for i, cell in ipairs(found) do
    found[i] = operations.read_inventory(cell)
  end
  return found
end

function operations.are_in_use(versions)
  local found = cjson.decode(versions)
  for i, each in ipairs(found) do
    found[i] = call('HEXISTS', key('users', each[1]), each[2])
  end
  return found
end
