-- wrk script. Its argument is a file of request and reply templates, in turn, separated by NUL.
local requests, replies, pending, id = {}, {}, {}, 1000000000
local worker
right, wrong = 0, 0

function setup(thread)
  worker = thread
end

function init(args)
  for request, reply in io.open(args[1], "rb"):read("*a"):gmatch("(%Z+)%z(%Z+)") do
    table.insert(requests, wrk.format("POST", nil, nil, request:format(id)):gsub(id, "%%d") .. "")
    table.insert(replies, reply)
  end
end

function request()
  id = id + 1
  pending[id] = true
  return requests[id % #requests + 1]:format(id)
end

function response(status, _, body)
  local answered = tonumber(body:match('"id":(1%d%d%d%d%d%d%d%d%d)'))
  if status == 200 and pending[answered] and body == replies[answered % #replies + 1]:format(answered) then
    pending[answered], right = nil, right + 1
  else
    wrong = wrong + 1
  end
end

function done(summary)
  local errors = summary.errors
  local lost = errors.connect + errors.read + errors.write + errors.timeout
  print(worker:get("right"), worker:get("wrong") + lost, summary.duration)
end
