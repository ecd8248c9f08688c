package grpcapi

import (
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// unmarshalLeniently is proto.Unmarshal, except that it accepts strings that are not UTF-8,
// so that validation can name the field. Otherwise gRPC would answer INTERNAL, and end a
// stream together with all its other calls.
func unmarshalLeniently(encoded []byte, message proto.Message) error {
	proto.Reset(message)
	return mergeFields(encoded, message.ProtoReflect())
}

// mergeFields has a bounded depth, because no request type is recursive.
func mergeFields(encoded []byte, message protoreflect.Message) error {
	return scanFields(encoded, func(number protowire.Number, record, payload []byte) error {
		field := message.Descriptor().Fields().ByNumber(number)
		switch {
		case field == nil || payload == nil:
		case field.IsMap() && field.MapKey().Kind() == protoreflect.StringKind && field.MapValue().Kind() == protoreflect.StringKind:
			return mergeMapEntry(payload, message.Mutable(field).Map())
		case field.IsMap():
		case field.Kind() == protoreflect.MessageKind && field.IsList():
			return mergeFields(payload, message.Mutable(field).List().AppendMutable().Message())
		case field.Kind() == protoreflect.MessageKind:
			return mergeFields(payload, message.Mutable(field).Message())
		case field.Kind() == protoreflect.StringKind && !field.IsList():
			message.Set(field, protoreflect.ValueOfString(string(payload)))
			return nil
		}
		return proto.UnmarshalOptions{Merge: true}.Unmarshal(record, message.Interface())
	})
}

func mergeMapEntry(encoded []byte, entries protoreflect.Map) error {
	const keyNumber, valueNumber = 1, 2
	fields := map[protowire.Number]string{}
	err := scanFields(encoded, func(number protowire.Number, _, payload []byte) error {
		if number <= valueNumber {
			fields[number] = string(payload)
		}
		return nil
	})
	entries.Set(protoreflect.ValueOfString(fields[keyNumber]).MapKey(), protoreflect.ValueOfString(fields[valueNumber]))
	return err
}
