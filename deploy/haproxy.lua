-- Cuts off the callers of a replica that hangs, so that they can try another.
--
-- HAProxy's own `on-marked-down shutdown-sessions` would do so for any replica that is down.
-- But one that is stopping is down too, and is still answering the requests that it has taken.
-- The two differ in how their checks fail: a stopping replica refuses, and a hung one is silent.

local function is_hung(replica)
  local stats = replica:get_stats()
  local is_down = stats.status:find('^DOWN')
  local timed_out = (stats.check_status or ''):find('TOUT$') -- L4TOUT or L7TOUT
  return is_down and timed_out
end

core.register_task(function()
  while true do
    for _, replica in pairs(core.backends.replicas.servers) do
      if is_hung(replica) then
        replica:shut_sess()
      end
    end
    core.msleep(500)
  end
end)
