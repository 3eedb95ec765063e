-- Gives a chat request the keys by which HAProxy finds the replica that served the turn before it.
--
-- A replica can resume only where a prompt ended, so a key is a digest of a conversation up to such a point:
--   this_turn    all of this request
--   last_turn    what came before the last answer, which was `this_turn` of the previous request
--   turn_before  what came before the answer before that, for a client that rewrites its last message afterwards
--   cut          the same as `this_turn`, where the body is too long to be read whole
--   store        no digest, but the mark in the id of the previous response or, without one, of the last item
-- Conversations that only share a system prompt or examples have no key in common, so they are spread.
-- Answers are left out, because clients trim them. A wrong key costs a cache miss, and never changes an answer.

local WINDOW = 1900000 -- bytes of a body that are read; HAProxy's buffer also holds the headers
local MOST_TOKENS = 100000 -- bounds the time that one body can take
local CUT_TEXT = 4096 -- bytes that count of a string that the window cuts
local QUOTE, BACKSLASH, BRACE, BRACKET = ('"\\{['):byte(1, 4)

local MARKED = "^%a+_(" .. ("%x"):rep(8) .. ")" .. ("%x"):rep(32) .. "$"

local function set(words)
    local made = {}
    for word in words:gmatch("%S+") do made[word] = true end
    return made
end

local TURNS = set("messages input")
local CONTEXT = set("system instructions cache_salt user safety_identifier prompt_cache_key")
local UNSTEADY = set("type id status cache_control") -- these change while a message stays the same

-- Returns where the string that opens at `from` closes, or nothing.
local function closing(body, from)
    local at = body:find('"', from + 1, true)
    while at do
        local before = at - 1
        while body:byte(before) == BACKSLASH do before = before - 1 end
        if (at - before) % 2 == 1 then return at end
        at = body:find('"', at + 1, true)
    end
end

-- Calls `visit(path, depth, text)` for each string value, and with no text at the end of each object or list.
-- `path` has the name of the field at each depth. Returns whether the body was whole.
local function walk(body, visit)
    local path, depth, at = {}, 0, 0
    for _ = 1, MOST_TOKENS do
        at = body:find('["{}%[%]]', at + 1)
        if not at then return false end
        local mark = body:byte(at)
        if mark == QUOTE then
            local last = closing(body, at)
            if not last then
                visit(path, depth, body:sub(at + 1, at + CUT_TEXT))
                return false
            end
            local text = body:sub(at + 1, last - 1)
            if body:find("^%s*:", last + 1) then path[depth] = text else visit(path, depth, text) end
            at = last
        elseif mark == BRACE or mark == BRACKET then
            depth = depth + 1
            path[depth] = ""
        else
            visit(path, depth)
            depth = depth - 1
            if depth <= 0 then return true end
        end
    end
    return false
end

-- Returns the texts beside the turns, those of the turns, how many of the latter precede each answer, wholeness, and
-- the mark of a store.
local function read(body)
    local context, texts, answers = {}, {}, {}
    local item, is_answer, answering = {}, false, false
    local previous, last_item

    local function end_item()
        if is_answer and not answering then answers[#answers + 1] = #texts end
        if not is_answer then table.move(item, 1, #item, #texts + 1, texts) end
        item, is_answer, answering = {}, false, is_answer
    end

    local whole = walk(body, function(path, depth, text)
        local field, name = path[1], path[depth]
        if text and depth == 1 and field == "previous_response_id" then previous = text:match(MARKED) end
        if text and depth == 3 and field == "input" and name == "id" then last_item = text:match(MARKED) or last_item end
        if not text then
            if TURNS[field] and depth == 3 then end_item() end
        elseif TURNS[field] and depth == 1 then -- Responses takes a plain string for one message of the user's
            texts[#texts + 1] = text
        elseif TURNS[field] and depth == 3 and name == "role" then
            is_answer = text == "assistant"
        elseif TURNS[field] and depth == 3 and name == "type" then
            is_answer = is_answer or text == "reasoning" or text:sub(-5) == "_call"
        elseif UNSTEADY[name] or path[depth - 1] == "cache_control" then
            return
        elseif TURNS[field] then
            item[#item + 1] = text
        elseif CONTEXT[field] or (field == "metadata" and name == "user_id") then
            -- Claude Code begins its system prompt with a line that differs in every request, and the engine drops it.
            context[#context + 1] = text:find("^x%-anthropic%-billing%-header:") and (text:match("\\n(.*)") or "") or text
        end
    end)
    if not whole then end_item() end
    table.sort(context)
    return table.concat(context, '"'), texts, answers, whole, previous or last_item
end

core.register_action("conversation", { "http-req" }, function(txn)
    local context, texts, answers, whole, store = read((txn.f:req_body() or ""):sub(1, WINDOW))

    local function key(name, count)
        if count and count > 0 then
            txn:set_var(name, tostring(txn.c:xxh64(context .. '"' .. table.concat(texts, '"', 1, count))))
        end
    end

    if store then txn:set_var("txn.store", store) end
    key("txn.this_turn", #texts)
    key("txn.last_turn", answers[#answers])
    key("txn.turn_before", answers[#answers - 1])
    key("txn.cut", not whole and #texts)
end)
