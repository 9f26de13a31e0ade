# Both sides render these with their chat templates. The keys of a tool are not in alphabetical order, on purpose.
- id: chat/system-turn
  messages:
    - {role: system, content: "You answer for a ferry company.\nKeep it short."}
    - {role: user, content: "Wann fährt die letzte Fähre? 最終便は?"}
- id: chat/tools
  tools: &tools
    - type: function
      function:
        name: next_ferry
        description: "When the next ferry leaves a pier, such as Göhren <north> or St. Ann's."
        parameters:
          type: object
          properties:
            pier: {type: string, description: "The pier's name."}
            bicycles: {type: integer, description: How many come along.}
          required: [pier]
  messages:
    - &question {role: user, content: "When can I leave Göhren with two bicycles?"}
- id: chat/tool-result
  tools: *tools
  messages:
    - {role: system, content: You answer for a ferry company.}
    - *question
    - role: assistant
      content: ""
      tool_calls:
        - {id: call00001, type: function, function: {name: next_ferry, arguments: {pier: Göhren, bicycles: 2}}}
    - {role: tool, tool_call_id: call00001, name: next_ferry, content: '{"leaves": "17:40", "deck": "lower"}'}
- id: chat/earlier-thinking
  messages:
    - *question
    - {role: assistant, reasoning_content: "The timetable says 17:40.", content: "At 17:40."}
    - {role: user, content: "And with three?"}
- id: chat/thinking-on
  chat_template_kwargs: {enable_thinking: true}
  messages: [*question]
- id: chat/thinking-off
  chat_template_kwargs: {enable_thinking: false}
  messages: [*question]
