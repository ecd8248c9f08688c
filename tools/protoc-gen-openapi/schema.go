package main

import (
	"fmt"

	"google.golang.org/protobuf/reflect/protoreflect"
)

// schema is the OpenAPI form of a value in proto JSON.
type schema struct {
	Ref         string              `json:"$ref,omitempty"`
	Description string              `json:"description,omitempty"`
	Type        string              `json:"type,omitempty"`
	Format      string              `json:"format,omitempty"`
	Pattern     string              `json:"pattern,omitempty"`
	Nullable    bool                `json:"nullable,omitempty"`
	Enum        []protoreflect.Name `json:"enum,omitempty"`
	AllOf       []*schema           `json:"allOf,omitempty"`
	AnyOf       []*schema           `json:"anyOf,omitempty"`
	Items       *schema             `json:"items,omitempty"`
	Properties  schemas             `json:"properties,omitempty"`
	Values      *schema             `json:"additionalProperties,omitempty"`
}

// schemas is the properties of an object, or the document's named types.
type schemas map[protoreflect.Name]*schema

const errorName = "google.rpc.Status"

var errorSchema = newObject(schemas{
	"code":    {Type: "integer", Description: "The gRPC status code."},
	"message": {Type: "string", Description: "Names the cause and the fix."},
	"details": {Type: "array", Items: newObject(schemas{
		"@type":  {Type: "string"},
		"reason": {Type: "string", Description: "Stable, for programs: REQUEST_ID_REUSED."},
		"domain": {Type: "string"},
	})},
})

func newObject(properties schemas) *schema { return &schema{Type: "object", Properties: properties} }

func newRef(name protoreflect.Name) *schema {
	return &schema{Ref: "#/components/schemas/" + string(name)}
}

// addMessage adds a message and the types within it, and returns a reference to it.
func (all schemas) addMessage(m protoreflect.MessageDescriptor) *schema {
	name := protoreflect.Name(m.FullName()[len(m.ParentFile().Package())+1:])
	if all[name] == nil {
		all[name] = &schema{Type: "object", Description: getComment(m), Properties: schemas{}}
		for i := range m.Fields().Len() {
			field := m.Fields().Get(i)
			all[name].Properties[field.Name()] = all.newFieldSchema(field)
		}
	}
	return newRef(name)
}

func (all schemas) newFieldSchema(f protoreflect.FieldDescriptor) (s *schema) {
	switch {
	case f.IsMap():
		s = &schema{Type: "object", Values: all.newValueSchema(f.MapValue())}
	case f.IsList():
		s = &schema{Type: "array", Items: all.newValueSchema(f)}
	default:
		if s = all.newValueSchema(f); s.Ref != "" {
			s = &schema{AllOf: []*schema{s}} // OpenAPI 3.0 ignores the siblings of $ref.
		}
		s.Nullable = f.Message() != nil
	}
	s.Description = getComment(f)
	return s
}

func (all schemas) newValueSchema(f protoreflect.FieldDescriptor) *schema {
	switch f.Kind() {
	case protoreflect.MessageKind:
		switch f.Message().FullName() {
		case "google.protobuf.Timestamp":
			return &schema{Type: "string", Format: "date-time"}
		case "google.protobuf.Struct":
			return &schema{Type: "object"}
		case "google.protobuf.Duration":
			return &schema{Type: "string", Pattern: `^-?\d+(\.\d+)?s$`}
		}
		return all.addMessage(f.Message())
	case protoreflect.EnumKind:
		return all.addEnum(f.Enum())
	case protoreflect.BoolKind:
		return &schema{Type: "boolean"}
	case protoreflect.StringKind:
		return &schema{Type: "string"}
	case protoreflect.BytesKind:
		return &schema{Type: "string", Format: "byte"}
	case protoreflect.FloatKind, protoreflect.DoubleKind:
		return &schema{Type: "number"}
	case protoreflect.Int64Kind, protoreflect.Uint64Kind, protoreflect.Sint64Kind, protoreflect.Fixed64Kind, protoreflect.Sfixed64Kind:
		return &schema{Type: "string", Format: "int64"} // A JSON number is exact only up to 2^53.
	default:
		return &schema{Type: "integer"}
	}
}

func (all schemas) addEnum(e protoreflect.EnumDescriptor) *schema {
	s := &schema{Type: "string", Description: getComment(e) + "\n"}
	for i := range e.Values().Len() {
		value := e.Values().Get(i)
		s.Enum = append(s.Enum, value.Name())
		s.Description += fmt.Sprintf("\n- `%s`: %s", value.Name(), getComment(value))
	}
	all[e.Name()] = s
	return newRef(e.Name())
}
