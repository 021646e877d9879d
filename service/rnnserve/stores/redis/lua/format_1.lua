-- Moves the streams of the first release, which kept them by their ids alone.
--
--   chores        zset  as `visits`. It names every cell that has any of the others.
--   records:CELL  hash  id -> its record
--   headers:CELL  hash  id -> a copy of the record's header
--   ids:CELL      zset  id, in order
--   due:CELL      zset  id
--   expired:CELL  zset  id, by the time at which to forget it

local function take_old_stream(cell, id)
  local header = call('HGET', key('headers', cell), id)
  call('HDEL', key('records', cell), id)
  call('HDEL', key('headers', cell), id)
  call('ZREM', key('ids', cell), id)
  call('ZREM', key('due', cell), id)
  if header then
    release_version(cell, header:sub(33, 64):match('^%Z*'))
  end
end

-- After the cell come six arguments for each stream: its id, its old record as it was read, and
-- those of `add_stream`. The address is empty for a record that cannot be read.
function operations.move_old_streams(cell)
  for i = 3, #ARGV, 6 do
    local id, record, address = ARGV[i], ARGV[i + 1], ARGV[i + 2]
    if (call('HGET', key('records', cell), id) or '') == record then
      take_old_stream(cell, id)
      if address ~= '' then
        add_stream(cell, unpack(ARGV, i + 2, i + 5))
      end
    end
  end
end

-- Returns 0 once the cell has no more.
function operations.move_old_expired(cell, unknown_holder)
  local found = call('ZPOPMIN', key('expired', cell), PAGE)
  for i = 1, #found, 2 do
    remember(cell, found[i] .. ' ' .. unknown_holder, found[i + 1])
  end
  if #found == 0 and call('EXISTS', key('ids', cell)) == 0 then
    call('ZREM', PREFIX .. 'chores', cell)
    if call('HEXISTS', CELLS, cell) == 1 then
      visit_by(cell, 0)
    end
  end
  return #found
end
