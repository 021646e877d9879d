-- One script makes every change to the store, and each read that spans keys. `scripts.py` joins
-- its constants, this file and the others. ARGV[1] names one of the `operations`.

local call = redis.call
local CELLS = PREFIX .. 'cells'
local operations = {}
local drop_streams -- of a cell that is deleted; see `streams.lua`

local function key(kind, name)
  return PREFIX .. kind .. ':' .. name
end

-- Pairs of a cell's name and what the command says of its key of this kind.
local function of_every_cell(command, kind)
  local found = call('HKEYS', CELLS)
  for i, cell in ipairs(found) do
    found[i] = { cell, call(command, key(kind, cell)) }
  end
  return found
end
