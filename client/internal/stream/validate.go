package stream

import (
	"fmt"
	"unicode/utf8"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/ration/ration/client/internal/rpcerror"
	rationv1 "github.com/ration/ration/gen/ration/v1"
)

// maxCallBytes is far above any call within the API's bounds, which the server enforces.
const maxCallBytes = 64 << 10

// ValidateCall returns the error that Invoke would return if call cannot be sent.
func ValidateCall(call *rationv1.Call) error {
	if encoded, err := proto.Marshal(call); err != nil || len(encoded) > maxCallBytes {
		return newInvalidFieldError(call)
	}
	return nil
}

// newInvalidFieldError names the field of the request that prevents call from being sent:
// one that is not UTF-8, or else the largest.
func newInvalidFieldError(call *rationv1.Call) error {
	message := call.ProtoReflect()
	request := message.Get(message.WhichOneof(message.Descriptor().Oneofs().ByName("request"))).Message()
	var problem string
	var maxSize int
	for field, value := range request.Range {
		size := 0
		for _, text := range appendTexts(nil, value.Interface()) {
			if size += len(text); !utf8.ValidString(text) {
				return rpcerror.New(codes.InvalidArgument, "INVALID_FIELD", fmt.Sprintf("%s is not valid UTF-8", field.Name()))
			}
		}
		if size > maxSize {
			maxSize = size
			problem = fmt.Sprintf("%s is too large at %d bytes: text may have 256 bytes, and a call 16 labels and 16 entries of metadata", field.Name(), size)
		}
	}
	return rpcerror.New(codes.InvalidArgument, "INVALID_FIELD", problem)
}

// appendTexts appends every string in the value of a field, at any depth.
func appendTexts(texts []string, value any) []string {
	switch value := value.(type) {
	case string:
		return append(texts, value)
	case protoreflect.Map:
		for key, entry := range value.Range {
			texts = appendTexts(appendTexts(texts, key.Interface()), entry.Interface())
		}
	case protoreflect.List:
		for i := range value.Len() {
			texts = appendTexts(texts, value.Get(i).Interface())
		}
	case protoreflect.Message:
		for _, member := range value.Range {
			texts = appendTexts(texts, member.Interface())
		}
	}
	return texts
}
