-- Cells and their versions.
--
--   cells          hash  name -> its record, as JSON
--   revision       grows with each change to `cells` or to a cell's `versions`
--   saved:UPLOAD   list  the parts of a saved cell
--   versions:CELL  hash  version -> its UPLOAD
--   users:CELL     hash  version -> the number of its streams

local ABANDONED = 600 -- seconds after which an unfinished upload goes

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
  drop_streams(cell)
  revise()
  return call('HDEL', CELLS, cell)
end

function operations.list_all_versions()
  return of_every_cell('HKEYS', 'versions')
end
