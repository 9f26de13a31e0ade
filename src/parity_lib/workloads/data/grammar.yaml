# Short answers, so that most of them end within a few dozen tokens. A schema is JSON text: YAML values are read as text.
- id: any-json
  grammar: json
  messages:
    - &brief {role: system, content: Be brief.}
    - {role: user, content: Write a small JSON object about a boat.}
- id: json-by-example
  grammar: json
  messages:
    - *brief
    - {role: user, content: Ana is 31.}
    - {role: assistant, content: '{"name": "Ana", "age": 31}'}
    - {role: user, content: Tom is 58.}
- id: after-a-brace
  grammar: json
  prompt: "A port, as JSON:\n{\"port\": \"Oslo\"}\nAnother port:\n{"
- id: parcel
  grammar: &parcel >-
    {"type": "object", "required": ["city", "kg"], "additionalProperties": false,
     "properties": {"city": {"type": "string"}, "kg": {"type": "integer", "minimum": 1, "maximum": 99}}}
  messages:
    - *brief
    - {role: user, content: A parcel of 12 kg goes to Porto. Give its city and kg as JSON.}
- id: parcel-accents
  grammar: *parcel
  messages:
    - *brief
    - {role: user, content: Send 7 kg to Łódź.}
- id: colours
  grammar: >-
    {"type": "array", "minItems": 2, "maxItems": 3, "items": {"$ref": "#/$defs/colour"},
     "$defs": {"colour": {"enum": ["red", "green", "blue", "white"]}}}
  messages:
    - *brief
    - {role: user, content: List the colours of the French flag.}
- id: date
  regex: '\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])'
  messages:
    - *brief
    - {role: user, content: Write 9 March 2021 as year-month-day.}
- id: sentence
  regex: '[A-Z][A-Za-z ,]+\.'
  messages:
    - *brief
    - {role: user, content: "What is the capital of Italy?"}
- id: sum
  ebnf: |
    root   ::= sum " = " number
    sum    ::= term (" " [-+*] " " term){1,3}
    term   ::= number | "(" sum ")"
    number ::= [0-9]{1,3}
  messages:
    - *brief
    - {role: user, content: "What is 17 + 25?"}
- id: no-grammar
  grammar: free
  messages:
    - *brief
    - {role: user, content: "What is the opposite of cold?"}
