# A writer and a critic take turns until the critic is content.
#
#   export OPENAI_API_KEY=...
#   postbus run examples/team.yaml --task "Write a four-line poem about an outbox."
#
# With no key, add --model test: a stand-in that always gives the same answer.
name: review
type: round_robin
model: openai:gpt-5

participants:
  - name: writer
    instructions: Write what the user asks for. If the critic has spoken, revise your draft. Give only the text.
    stream: true

  - name: critic
    instructions: Name the one change that would most improve the latest draft. If it needs none, say APPROVE.
    stream: true

stop:            # whichever comes first
  text: APPROVE
  speaker: critic
  turns: 6
